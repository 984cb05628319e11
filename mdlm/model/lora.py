"""Separates LoRA adapters or a drafter from the base weights, and merges adapters in."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mdlm.model.config import ModelConfig
from mdlm.model.drafter import REDUCED_HEAD
from mdlm.model.params import Params


def split(config: ModelConfig, params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the trainable weights and the frozen ones. By default, all are trainable."""
    if not (config.lora_rank or config.drafter):
        return params, {}
    part = "drafter." if config.drafter else ".lora_"
    adapters = {name: x for name, x in params.items() if part in name and name != REDUCED_HEAD}
    return adapters, {name: x for name, x in params.items() if name not in adapters}


def merged(config: ModelConfig, params: Params, in_place: bool = False) -> Params:
    """Returns the weights with the adapters merged into their kernels.

    A merged kernel becomes float32, which preserves small updates. With `in_place` it keeps its
    dtype and overwrites the given kernel, so that the model is never in memory twice.
    """
    if not config.lora_rank:
        return params
    adapters, plain = split(config, params)

    def merge(
        kernel: Float[Array, "*N I O"], a: Float[Array, "*N I R"], b: Float[Array, "*N R O"]
    ) -> Float[Array, "*N I O"]:
        change = jnp.matmul(a, b, precision="highest").astype(jnp.float32)
        total = kernel + config.lora_alpha / config.lora_rank * change
        return total.astype(kernel.dtype) if in_place else total

    apply = jax.jit(merge, donate_argnums=0) if in_place else merge
    for stem in sorted({name.rpartition(".")[0] for name in adapters}):
        parts = (params[f"{stem}.{part}"] for part in ("kernel", "lora_a", "lora_b"))
        plain[f"{stem}.kernel"] = apply(*parts)
    return plain
