"""Layers of different shapes in one model."""

import jax
import jax.numpy as jnp
import numpy as np
from models import run_of

from mdlm.data.tokenizers import CharTokenizer
from mdlm.inference.language_model import LanguageModel
from mdlm.model import layers
from mdlm.model.params import init_params, with_params
from mdlm.sampling import Query


def test_each_run_of_equal_layers_is_a_stack_with_its_own_cache(monkeypatch):
    def mixed(config, index, usual=layers.layer_spec):
        other = {"attention": layers.AttentionSpec(2, 1, 6, True)}
        other["mlp"] = layers.MlpSpec(10, "gelu", False)
        return usual(config, index)._replace(**other if index == 2 else {})

    monkeypatch.setattr(layers, "layer_spec", mixed)
    run = run_of("block", model__layers=5, model__decoder_layers=4)
    params = jax.jit(init_params, static_argnums=0)(run.model_config, jax.random.key(0))
    shapes = {name: x.shape for name, x in params.items() if name.endswith(".key.kernel")}
    assert [*shapes.values()] == [(2, 16, 8), (1, 16, 6), (2, 16, 8)]
    assert "layers_1.key_norm.scale" in params and "layers_1.gate.kernel" not in params

    tokens = jnp.array([[0, 1, 5, 5]])
    query = Query.of(tokens, tokens >= 0)
    slopes = jax.jit(jax.grad(lambda x: with_params(run.model_config, x)(query, 4).max()))(params)
    used = np.concatenate([slopes[name].any(axis=(1, 2)) for name in shapes])
    assert used.tolist() == [False, True, True, True, True]  # The decoder is the top four.

    model = LanguageModel(with_params(run.model_config, params), CharTokenizer("abcd"), run.config)
    options = {"max_tokens": 7, "ban": [4]}
    cached, uncached = (model.generate("abcab", cache=x, **options) for x in ("auto", "off"))
    assert cached[0].text == uncached[0].text and cached[0].positions < uncached[0].positions
