"""Continuous batching: a finished row gives its place in the batch to a waiting one."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .cache import Cache
from .calls import Canvas
from .program import LoopState, Program
from .requests import Requests
from .results import Result


@jax.jit(donate_argnames="carry")
def exchange(
    program: Program, carry: LoopState, canvas: Canvas, requests: Requests, drains: Bool[Array, ""]
) -> tuple[LoopState, Int[Array, " B"], Result]:
    """Starts each row of `canvas` in turn, decoding until a place in the batch is free for it.

    Returns the new carry, the places, and the results of the rows that left them. With `drains`,
    all rows of `carry` finish and leave, and no new row starts. A row starts on its own, so that
    its prompt is encoded only once.
    """
    numbers = jnp.arange(len(requests.keys))

    def admit(carry: LoopState, number: Int[Array, ""]) -> tuple[LoopState, Any]:
        wanted = ~drains | (numbers == number)
        carry = jax.lax.while_loop(
            lambda x: ~(x.counters.done & wanted).any(), program.advance, carry
        )
        place = (carry.counters.done & wanted).argmax()
        result = jax.tree.map(lambda x: x[0], program.finish(_row(carry, place)))
        fresh = jax.lax.cond(
            drains,
            lambda: _row(carry, place),
            lambda: program.begin(*_row((canvas, requests), number)),
        )
        return with_row(carry, place, fresh), (place, result)

    carry, (places, results) = jax.lax.scan(admit, carry, numbers)
    return carry, places, results


def _axes(rows: Any) -> Any:
    """Returns the batch axis of each leaf."""
    return jax.tree.map(
        lambda x: x.batch_axes() if isinstance(x, Cache) else 0,
        rows,
        is_leaf=lambda x: isinstance(x, Cache),
    )


def rows_at(rows: Any, numbers: Int[Array, " n"]) -> Any:
    """Returns a batch of those rows, which may be larger or smaller."""
    return jax.tree.map(lambda x, axis: x[(*[slice(None)] * axis, numbers)], rows, _axes(rows))


def _row(rows: Any, number: Int[Array, ""]) -> Any:
    return jax.tree.map(
        lambda x, axis: jax.lax.dynamic_index_in_dim(x, number, axis), rows, _axes(rows)
    )


def with_row(rows: Any, number: Int[Array, ""], row: Any) -> Any:
    """Returns the batch with a batch of one `row` in the place `number`."""

    def put(x: Array, new: Array, axis: int) -> Array:
        return jax.lax.dynamic_update_index_in_dim(x, new, number, axis)

    return jax.tree.map(put, rows, row, _axes(rows))
