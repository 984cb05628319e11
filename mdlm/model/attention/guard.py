"""Runs a kernel whose mask is fixed only on the batches for which that mask is the right one."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mdlm.model.attention.flash import Kernel, Part
from mdlm.model.patterns import Sight, Span


def spans_slots(sight: Sight, span: Span | None, real: Bool[Array, "B L"]) -> Bool[Array, ""]:
    """Whether the `real` queries' spans of positions come to these spans of key slots."""
    queries, keys = sight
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
    return jax.lax.cond(_throughout(exact), fixed, otherwise, q, parts)


@jax.custom_batching.custom_vmap
def _throughout(holds: Bool[Array, "..."]) -> Bool[Array, ""]:
    """One answer for a whole `vmap`, under which a `cond` would run both its branches."""
    return holds.all()


_throughout.def_vmap(lambda _size, _mapped, holds: (_throughout(holds), False))
