"""Helpers for kernels whose mask is fixed at compile time.

Such a mask is in terms of slots, and a pattern is in terms of positions. The two usually agree once
each row's padding is moved to its end. Whether they do is checked for each batch at run time.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from mdlm.model.attention.parts import Kernel, Part
from mdlm.model.patterns import Span, Visibility
from mdlm.sampling.top import all_mapped


def present_first(present: Bool[Array, "B S"]) -> tuple[Int[Array, "B S"], Int[Array, "B S"]]:
    """The stable order of each row's slots that puts its padding last, and the inverse order."""
    after = present.sum(axis=1, keepdims=True) + jnp.cumsum(~present, axis=1)
    inverse = jnp.where(present, jnp.cumsum(present, axis=1), after) - 1
    slots = jnp.arange(present.shape[1])
    return jax.vmap(lambda to: slots.at[to].set(slots, unique_indices=True))(inverse), inverse


def permute(x: Shaped[Array, "B S ..."], order: Int[Array, "B S"]) -> Shaped[Array, "B S ..."]:
    """Reorders the slots of each row."""
    return jax.vmap(lambda row, to: row.at[to].get(unique_indices=True, mode="clip"))(x, order)


def right_padded(kernel: Kernel) -> Kernel:
    """Wraps `kernel` so that the padding of its queries and keys comes after their other slots."""

    def attend(q: Float[Array, "B L H K"], parts: Sequence[Part]) -> Float[Array, "B L H K"]:
        order, inverse = present_first(parts[0].visibility.keys.present)

        def reorder(part: Part) -> Part:
            key_order, _ = present_first(part.visibility.keys.present)
            keys, values = (permute(x.swapaxes(1, 2), key_order).swapaxes(1, 2) for x in part[:2])
            query_slots = jax.tree.map(lambda x: permute(x, order), part.visibility.queries)
            key_slots = jax.tree.map(lambda x: permute(x, key_order), part.visibility.keys)
            return Part(keys, values, Visibility(query_slots, key_slots))

        return permute(kernel(permute(q, order), list(map(reorder, parts))), inverse)

    return attend


def spans_slots(
    visibility: Visibility, span: Span | None, real: Bool[Array, "B L"]
) -> Bool[Array, ""]:
    """Whether each `real` query's span of positions selects the same keys as this span of slots."""
    queries, keys = visibility
    if queries.span is None and span is None:
        return jnp.array(True)
    slots = keys.position.shape[1]
    same = jnp.all((keys.position == jnp.arange(slots)[None]) | ~keys.present)
    whole = jnp.array(0), jnp.array(slots)
    for ours, other in zip(queries.span or whole, span or whole, strict=True):
        same &= jnp.all((jnp.clip(ours, 0, slots) == jnp.clip(other, 0, slots)) | ~real)
    return same


def either(
    exact: Bool[Array, ""],
    fixed: Kernel,
    otherwise: Kernel,
    q: Float[Array, "B L H K"],
    parts: Sequence[Part],
) -> Float[Array, "B L H K"]:
    """Runs `fixed` if it is `exact` for every call of an enclosing `vmap`."""
    return jax.lax.cond(all_mapped(exact), fixed, otherwise, q, parts)
