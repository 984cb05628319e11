"""cuDNN's fused attention, for the batches in which a pattern comes to full or causal attention."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mdlm.model.attention import guard
from mdlm.model.attention.flash import Kernel, Part
from mdlm.model.patterns import Pattern


def before(otherwise: Kernel, pattern: Pattern) -> Kernel:
    """A kernel that takes cuDNN where that is exact."""
    query, causal = pattern.query, pattern.clean and pattern.block_size == 1
    plain = all(x is None for x in (query.cache, query.shadows, query.documents))
    even = query.positions.shape[1] % 2 == 0  # JAX refuses the gradient at other lengths.
    if plain and even and (causal or not pattern.block_size):
        return functools.partial(_attend, causal=causal, otherwise=otherwise)
    return otherwise


def _attend(
    q: Float[Array, "B L H K"], parts: Sequence[Part], causal: bool, otherwise: Kernel
) -> Float[Array, "B L H K"]:
    def fused(q: Float[Array, "B L H K"], parts: Sequence[Part]) -> Float[Array, "B L H K"]:
        keys, values = (x.swapaxes(1, 2) for x in parts[0][:2])
        return jax.nn.dot_product_attention(
            q, keys, values, scale=1.0, is_causal=causal, implementation="cudnn"
        )

    sight, ends = parts[0].sight, jnp.arange(q.shape[1])[None] + 1
    present = sight.keys.present
    exact = guard.spans_slots(sight, (0 * ends, ends) if causal else None, present)
    # Causal attention never reaches padding on the right.
    exact &= jnp.all(present[:, :-1] >= present[:, 1:] if causal else present)
    return guard.either(exact, fused, otherwise, q, parts)
