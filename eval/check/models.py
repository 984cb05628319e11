"""Small models with random weights. NumPy draws them, since compiling an initialiser is slow."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mdlm.checkpoints.run_folder import model_config
from mdlm.core.config import complete
from mdlm.eval.bench.setup import without_weights
from mdlm.inference.language_model import LanguageModel
from mdlm.model.config import ModelConfig
from mdlm.model.params import Params, abstract_params, with_params

VOCABULARY = 258


def small_config(fields: Mapping[str, Any]) -> ModelConfig:
    """The model that these config fields describe, with the defaults for all others."""
    recipe = complete(fields)
    return model_config(recipe, without_weights(recipe, VOCABULARY).tokenizer)


def small_model(fields: Mapping[str, Any]) -> LanguageModel:
    model, config = without_weights(complete(fields), VOCABULARY), small_config(fields)
    return dataclasses.replace(model, denoiser=with_params(config, random_params(config)))


def random_params(config: ModelConfig) -> Params:
    """The same float32 weights for any compute type, placed as `config.mesh` shards them."""
    rng, params = np.random.default_rng(0), {}
    for name, like in sorted(abstract_params(config).items()):
        values = rng.normal(name.endswith("scale"), config.width**-0.5, like.shape)
        params[name] = jax.device_put(values.astype(np.float32), like.sharding)
    return params
