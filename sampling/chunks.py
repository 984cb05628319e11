"""Works on logits in chunks, so that those of a whole batch never exist at once."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Float, Key

LOGITS_AT_ONCE = 2**26  # On each device: 256 MB in float32. One row's may be more.
_DRAWN_AT_ONCE = 2**22  # In each row. A draw holds several arrays of that size.


def map_rows(function: Callable[[Any], Any], rows: Any, logits_per_row: int, shards: int) -> Any:
    """`function(rows)`, for a function that treats each row alone, computed in chunks of rows.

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
    """`function(keys, logits)` for one row, computed in chunks of positions."""
    chunks = _fewest_chunks(len(keys), max(_DRAWN_AT_ONCE // logits.shape[1], 1))
    return _map(lambda part: function(*part), (keys, logits), chunks)


def _fewest_chunks(size: int, most: int) -> int:
    """Of equal size, and with at most `most` items each."""
    return next(n for n in range(1, size + 1) if size % n == 0 and size // n <= most)


def _map(function: Callable[[Any], Any], items: Any, chunks: int) -> Any:
    """The chunks are strided, so that every item stays on its device."""
    if chunks == 1:
        return function(items)

    def split(x: Array) -> Array:
        return x.reshape(len(x) // chunks, chunks, *x.shape[1:]).swapaxes(0, 1)

    def join(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(chunks * x.shape[1], *x.shape[2:])

    return jax.tree.map(join, jax.lax.map(function, jax.tree.map(split, items)))
