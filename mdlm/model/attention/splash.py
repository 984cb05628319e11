"""Splash attention on a TPU for any pattern, with the mask of one strip of queries at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention
from jaxtyping import Array, Float

from mdlm.model.attention.flash import Part
from mdlm.model.patterns import QuerySlots, Sight

TILE = 512  # A multiple of 128.


def kernel(mask: Any, tile: int) -> Any:
    """Of one row's queries [H L K], and its keys and values [G S K]."""
    tiles: list[Any] = [tile] * 8  # Of the three passes.
    sizes = splash_attention.BlockSizes(*tiles)
    made = splash_attention.make_splash_mha_single_device(mask, block_sizes=sizes)
    # The flag only names a profiler's scope. JAX 0.10.2 traces it, and then branches on it.
    made.fwd_mask_info = made.fwd_mask_info._replace(is_dynamic_mask=None)
    return made


def attend(q: Float[Array, "B L H K"], parts: Sequence[Part]) -> Float[Array, "B L H K"]:
    return jax.lax.map(lambda row: _row(*row), (q, parts))


def _row(q: Float[Array, "L H K"], parts: Sequence[Any]) -> Float[Array, "L H K"]:
    keys, values, sights = zip(*parts, strict=True)
    # In float32, since the strips' gradients add up in this type.
    entries = [_whole_tiles(jnp.concatenate(x, 1, jnp.float32), 1) for x in (keys, values)]

    @jax.checkpoint
    def strip(q: Float[Array, "T H K"], queries: list[QuerySlots]) -> Float[Array, "T H K"]:
        masks = [
            Sight(side, sight.keys).mask() for side, sight in zip(queries, sights, strict=True)
        ]
        mask = jnp.hstack([jnp.broadcast_to(x, (TILE, x.shape[1])) for x in masks])
        mask = _whole_tiles(mask, 1)
        # Splash divides by zero if a whole strip sees nothing.
        mask |= ~mask.any(axis=1, keepdims=True) & (jnp.arange(mask.shape[1]) == 0)[None]
        mixed = kernel(mask[None], TILE)(q.swapaxes(0, 1), *(x.astype(q.dtype) for x in entries))
        return mixed.swapaxes(0, 1)

    strips = jax.tree.map(
        lambda x: _whole_tiles(x, 0).reshape(-1, TILE, *x.shape[1:]),
        (q, [sight.queries for sight in sights]),
    )
    return jax.lax.map(lambda each: strip(*each), strips).reshape(-1, *q.shape[1:])[: len(q)]


def _whole_tiles(x: Array, axis: int) -> Array:
    return jnp.pad(x, [(0, -size % TILE * (each == axis)) for each, size in enumerate(x.shape)])
