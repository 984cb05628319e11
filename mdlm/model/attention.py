"""Rotary positions and grouped-query attention. H query heads, G K/V heads, K head width."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def rotate(
    x: Float[Array, "B L H K"], positions: Int[Array, "B L"], base: float
) -> Float[Array, "B L H K"]:
    """RoPE: turns each pair (j, j + K/2) by position * base^(-2j/K)."""
    half = x.shape[-1] // 2
    angles = jnp.einsum("bl,k->blk", positions, base ** (-jnp.arange(half) / half))[:, :, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    v, w = x[..., :half], x[..., half:]
    return jnp.concatenate([v * cos - w * sin, v * sin + w * cos], axis=-1)


def attend(
    q: Float[Array, "B L H K"],
    k: Float[Array, "B L G K"],
    v: Float[Array, "B L G K"],
    mask: Bool[Array, "B #L L"],
) -> Float[Array, "B L H K"]:
    """A slot that `mask` lets see nothing still gets finite values.

    The softmax is normalised after the product with the values, where the array is smaller. On a
    CPU that trains faster than `jax.nn.dot_product_attention`.
    """
    rows, length, heads, width = q.shape
    groups = k.shape[2]
    # The query heads that share a K/V head become one longer run of queries.
    q = (q * width**-0.5).transpose(0, 2, 1, 3).reshape(rows, groups, -1, width)
    k, v = k.transpose(0, 2, 1, 3), v.transpose(0, 2, 1, 3)
    scores = jnp.einsum("bgqk,bgsk->bgqs", q, k, preferred_element_type=jnp.float32)
    if mask.shape[1] > 1:
        mask = jnp.tile(mask, (1, heads // groups, 1))
    scores += jnp.where(mask, 0.0, -1e30)[:, None]
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    mixed = jnp.einsum("bgqs,bgsk->bgqk", weights.astype(v.dtype), v)
    mixed = (mixed / weights.sum(axis=-1, keepdims=True)).astype(v.dtype)
    return mixed.reshape(rows, heads, length, width).transpose(0, 2, 1, 3)
