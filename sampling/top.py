"""The best tokens of a large vocabulary, found without sorting it. Ties go to the lower id."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Real


def argmax(values: Float[Array, "*W V"]) -> Int[Array, "*W"]:
    """Two plain reductions, which a CPU runs five times as fast as `jnp.argmax`'s one."""
    ids = jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    return jnp.where(values < values.max(axis=-1, keepdims=True), values.shape[-1], ids).min(-1)


def top_k(values: Float[Array, "W V"], k: int) -> tuple[Float[Array, "W K"], Int[Array, "W K"]]:
    """`lax.top_k`, kept on a matrix under `vmap`. With more axes, XLA sorts the rows on a CPU."""

    @jax.custom_batching.custom_vmap
    def of_rows(rows: Float[Array, "W V"]) -> Any:
        return tuple(jax.lax.top_k(rows, k))

    @of_rows.def_vmap
    def _(size: int, mapped: Any, rows: Float[Array, "B W V"]) -> Any:
        found = of_rows(rows.reshape(-1, rows.shape[-1]))
        return tuple(x.reshape(size, -1, k) for x in found), (True, True)

    return of_rows(values)


def leading(
    values: Float[Array, " V"], weights: Float[Array, " V"], limit: Real[ArrayLike, ""]
) -> Bool[Array, " V"]:
    """The best token, and each other before which the better ones weigh less than `limit`.

    It finds the last such value bit by bit, as integers that lie in the order of the floats.
    """
    bits = jax.lax.bitcast_convert_type(jnp.where(values == 0, 0, values), jnp.uint32)
    order = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))

    def raised(step: Int[Array, ""], edge: Array) -> Array:
        higher = edge | (jnp.uint32(1 << 31) >> step.astype(jnp.uint32))
        return jnp.where(weights.sum(where=order >= higher) >= limit, higher, edge)

    edge = jnp.minimum(jax.lax.fori_loop(0, 32, raised, jnp.uint32(0)), order.max())
    tied = weights * (order == edge)
    before = weights.sum(where=order > edge) + (jnp.cumsum(tied) - tied)
    return ((order > edge) | ((order == edge) & (before < limit))).at[argmax(values)].set(True)
