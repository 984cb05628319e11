"""Processes logits in chunks, so that those of a whole batch are never in memory at once."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, Key

LOGITS_AT_ONCE = 2**26  # Per device: 256 MB in float32. A single row may exceed it.
_DRAWN_AT_ONCE = 2**22  # Per row. Sampling holds several arrays of this size.


def map_rows(function: Callable[[Any], Any], rows: Any, logits_per_row: int, shards: int) -> Any:
    """Computes `function(rows)` in chunks of rows. `function` must treat rows independently.

    Every array has a leading batch axis, which is split over `shards` devices. A chunk takes the
    same number of rows from each of them.
    """
    local = max(len(jax.tree.leaves(rows)[0]) // shards, 1)
    most = max(LOGITS_AT_ONCE // logits_per_row, 1)
    return _map(function, rows, _fewest_chunks(local, most))


def map_positions(
    function: Callable[[Key[Array, " n"], Float[Array, "n V"]], Array],
    keys: Key[Array, " W"],
    logits: Float[Array, "W V"],
) -> Array:
    """Computes `function(keys, logits)` for one row, in chunks of positions."""
    chunks = _fewest_chunks(len(keys), max(_DRAWN_AT_ONCE // logits.shape[1], 1))
    return _map(lambda part: function(*part), (keys, logits), chunks)


def _fewest_chunks(size: int, most: int) -> int:
    """Returns the smallest number of equal chunks that have at most `most` items each."""
    return next(n for n in range(1, size + 1) if size % n == 0 and size // n <= most)


def _map(function: Callable[[Any], Any], items: Any, chunks: int) -> Any:
    """Maps `function` over chunks, which are strided so that every item stays on its device."""
    if chunks == 1:
        return function(items)

    def split(x: Array) -> Array:
        return x.reshape(len(x) // chunks, chunks, *x.shape[1:]).swapaxes(0, 1)

    def join(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(chunks * x.shape[1], *x.shape[2:])

    return jax.tree.map(join, jax.lax.map(function, jax.tree.map(split, items)))
