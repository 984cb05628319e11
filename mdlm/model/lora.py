"""Which weights are LoRA's adapters, and the plain weights that they stand for."""

from typing import Any

import jax.numpy as jnp

from mdlm.model.config import ModelConfig
from mdlm.model.params import Params


def split(config: ModelConfig, params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights that train, and the base that does not. Without LoRA, all train."""
    if not config.lora_rank:
        return params, {}
    adapters = {name: x for name, x in params.items() if ".lora_" in name}
    return adapters, {name: x for name, x in params.items() if name not in adapters}


def merged(config: ModelConfig, params: Params) -> Params:
    """A kernel that had an adapter is float32, which keeps the small changes."""
    if not config.lora_rank:
        return params
    adapters, plain = split(config, params)
    for stem in {name.rpartition(".")[0] for name in adapters}:
        change = jnp.matmul(params[f"{stem}.lora_a"], params[f"{stem}.lora_b"], precision="highest")
        plain[f"{stem}.kernel"] += config.lora_alpha / config.lora_rank * change.astype(jnp.float32)
    return plain
