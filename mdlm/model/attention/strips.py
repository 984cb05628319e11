"""Attention under any pattern, with a library kernel that takes an explicit mask.

The mask exists for one strip of T queries at a time, and the backward pass builds it again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float

from mdlm.model.attention.parts import ALIGNMENT, Part, pad_to_multiple
from mdlm.model.patterns import KeySlots, QuerySlots, Visibility

MaskedKernel = Callable[
    [
        Float[Array, "B T H K"],
        Float[Array, "B G S K"],
        Float[Array, "B G S K"],
        Bool[Array, "B T S"],
    ],
    Float[Array, "B T H K"],
]


def attend(
    q: Float[Array, "B L H K"],
    parts: Sequence[Part],
    kernel: MaskedKernel,
    max_queries: int,
    key_multiple: int,
) -> Float[Array, "B L H K"]:
    """Calls `kernel` on equal strips of queries, with the keys padded to `key_multiple` slots."""
    rows, length = q.shape[:2]
    count = math.ceil(length / max_queries)
    size = ALIGNMENT * math.ceil(length / count / ALIGNMENT)

    def split(x: Array) -> Array:
        return pad_to_multiple(x, size, 1).reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    keys, values, visibilities = zip(*parts, strict=True)
    entries = [pad_to_multiple(jnp.concatenate(x, 2), key_multiple, 2) for x in (keys, values)]
    strips = jax.tree.map(split, (q, [visibility.queries for visibility in visibilities]))
    mixed = _attend(kernel, *strips, entries, [visibility.keys for visibility in visibilities])
    return mixed.swapaxes(0, 1).reshape(rows, -1, *q.shape[2:])[:, :length]


def _strip(
    kernel: MaskedKernel,
    queries: list[QuerySlots],
    keys: list[KeySlots],
    q: Float[Array, "B T H K"],
    entries: list[Float[Array, "B G S K"]],
) -> Float[Array, "B T H K"]:
    masks = [Visibility(*sides).mask() for sides in zip(queries, keys, strict=True)]
    mask = jnp.concatenate([jnp.broadcast_to(x, (*q.shape[:2], x.shape[2])) for x in masks], 2)
    mask = pad_to_multiple(mask, entries[0].shape[2], 2)
    # A query that sees nothing is shown the first key, so that no kernel divides by zero.
    mask |= ~mask.any(axis=2, keepdims=True) & (jnp.arange(mask.shape[2]) == 0)[None, None]
    return kernel(q, entries[0], entries[1], mask)


# JAX cannot `vmap` cuDNN with a mask that the heads share, so both passes turn `vmap` into a loop.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernel: MaskedKernel, q: Any, queries: Any, entries: Any, keys: Any) -> Any:
    @sequential_vmap
    def forward(q: Any, queries: Any, entries: Any, keys: Any) -> Any:
        return jax.lax.map(lambda x: _strip(kernel, x[1], keys, x[0], entries), (q, queries))

    return forward(q, queries, entries, keys)


def _backward(kernel: MaskedKernel, inputs: Any, d_mixed: Float[Array, "N B T H K"]) -> Any:
    @sequential_vmap
    def backward(q: Any, queries: Any, entries: Any, keys: Any, d_mixed: Any) -> Any:
        def step(sums: Any, strip: Any) -> Any:
            q, queries, d_mixed = strip
            _, pullback = jax.vjp(functools.partial(_strip, kernel, queries, keys), q, entries)
            d_q, d_entries = pullback(d_mixed)
            return jax.tree.map(jnp.add, sums, d_entries), d_q

        zeros = [jnp.zeros(x.shape, jnp.float32) for x in entries]
        sums, d_q = jax.lax.scan(step, zeros, (q, queries, d_mixed))
        return d_q, [total.astype(x.dtype) for total, x in zip(sums, entries, strict=True)]

    d_q, d_entries = backward(*inputs, d_mixed)
    return d_q, None, d_entries, None


_attend.defvjp(lambda kernel, *inputs: (_attend(kernel, *inputs), inputs), _backward)
