"""Attention that holds all its scores at once: the reference for the others."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


class Keys(NamedTuple):
    """Slots to attend to: a call's own, or a cache."""

    keys: Float[Array, "B G S K"]
    values: Float[Array, "B G S K"]
    mask: Bool[Array, "B #L S"]


def _product(q: Float[Array, "B G Q K"], keys: Float[Array, "B G S K"]) -> Float[Array, "B G Q S"]:
    return jnp.einsum("bgqk,bgsk->bgqs", q, keys, preferred_element_type=jnp.float32)


def _product_gradient(inputs: tuple[Array, Array], grad: Float[Array, "B G Q S"]) -> Any:
    """That of the keys is made transposed. As XLA would make it, a CPU takes four times as long."""
    (q, keys), grad = inputs, grad.astype(inputs[0].dtype)
    return grad @ keys, jax.lax.optimization_barrier(q.mT @ grad).mT.astype(keys.dtype)


_scores = jax.custom_vjp(_product)
_scores.defvjp(lambda *inputs: (_product(*inputs), inputs), _product_gradient)


def attend(q: Float[Array, "B L H K"], parts: Sequence[Keys]) -> Float[Array, "B L H K"]:
    """One softmax over all `parts`, which are not copied. A slot that sees nothing stays finite.

    The softmax is normalised after the product with the values, where the array is smaller. On a
    CPU that trains faster than `jax.nn.dot_product_attention`.
    """
    rows, length, heads, width = q.shape
    groups = parts[0].keys.shape[1]
    # The query heads that share a K/V head become one longer run of queries.
    q = (q * width**-0.5).transpose(0, 2, 1, 3).reshape(rows, groups, -1, width)

    def score(part: Keys) -> Float[Array, "B G Q S"]:
        mask = jnp.tile(part.mask, (1, heads // groups, 1)) if part.mask.shape[1] > 1 else part.mask
        return _scores(q, part.keys) + jnp.where(mask, 0.0, -1e30)[:, None]

    scores = list(map(score, parts))
    top = functools.reduce(jnp.maximum, (each.max(axis=-1, keepdims=True) for each in scores))
    weights = [jnp.exp(each - jax.lax.stop_gradient(top)) for each in scores]
    mixed = sum(
        jnp.einsum("bgqs,bgsk->bgqk", each.astype(q.dtype), part.values)
        for each, part in zip(weights, parts, strict=True)
    )
    total = sum(each.sum(axis=-1, keepdims=True) for each in weights)
    mixed = jnp.divide(mixed, total).astype(q.dtype)
    return mixed.reshape(rows, heads, length, width).transpose(0, 2, 1, 3)
