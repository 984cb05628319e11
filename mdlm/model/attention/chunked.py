"""The tiles of `flash` as XLA loops, for any platform, type and shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mdlm.model.attention import flash

TILE = 256


def attend(q: Float[Array, "B L H K"], parts: Sequence[flash.Part]) -> Float[Array, "B L H K"]:
    tiles = math.ceil(q.shape[1] / TILE)
    tile = 8 * math.ceil(q.shape[1] / tiles / 8)  # Even shares leave little padding.
    return flash.attend(q, parts, _launch, tile)


def _launch(body: Callable[..., Any], inputs: Any, like: Any) -> Any:
    """Heads go together. Rows and tiles go in turn, since each has its own tiles to skip."""

    def tile(row: Any, index: Array) -> Any:
        outputs = _over_heads(_over_heads(lambda head: body(index, *head)))(row)
        return tuple(x.astype(to.dtype) for x, to in zip(outputs, like, strict=True))

    indices = jnp.arange(like[0].shape[3])
    outputs = jax.lax.map(lambda row: jax.lax.map(lambda i: tile(row, i), indices), inputs)
    return tuple(jnp.moveaxis(x, 1, 3) for x in outputs)


def _over_heads(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Maps the first axis. Arrays in which it is 1 are shared."""

    def mapped(tree: Any) -> Any:
        axes = jax.tree.map(lambda x: 0 if len(x) > 1 else None, tree)
        size = max(map(len, jax.tree.leaves(tree)))
        tree = jax.tree.map(lambda x: x if len(x) > 1 else x[0], tree)
        return jax.vmap(function, (axes,), axis_size=size)(tree)

    return mapped
