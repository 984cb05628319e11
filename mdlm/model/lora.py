"""Which weights are LoRA's adapters, and the plain weights that they stand for."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mdlm.model.config import ModelConfig
from mdlm.model.params import Params


def split(config: ModelConfig, params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights that train, and the base that does not. Without LoRA, all train."""
    if not config.lora_rank:
        return params, {}
    adapters = {name: x for name, x in params.items() if ".lora_" in name}
    return adapters, {name: x for name, x in params.items() if name not in adapters}


def merged(config: ModelConfig, params: Params, in_place: bool = False) -> Params:
    """The weights of the same model without adapters.

    A kernel that had an adapter becomes float32, which keeps the small changes. With `in_place` it
    keeps its dtype and overwrites the given kernel, so that the model is never in memory twice.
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
