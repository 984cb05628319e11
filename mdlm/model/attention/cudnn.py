"""Fused attention on NVIDIA GPUs, through cuDNN."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mdlm.model.attention import fixed_mask, strips
from mdlm.model.attention.parts import ALIGNMENT, Kernel, Part, aligned
from mdlm.model.patterns import Pattern

STRIP = 1024  # The most queries in one call with an explicit mask.


def kernel(pattern: Pattern) -> Kernel:
    """Uses cuDNN's own full or causal attention where that is exact, and a mask elsewhere."""
    query, causal = pattern.query, pattern.clean and pattern.block_size == 1
    if not pattern.is_regular or query.documents is not None:
        return masked
    if pattern.own().queries.span is None:
        return aligned(_full)
    # A traced reach may turn out to be that of a global layer.
    if query.cache is None and (causal or not pattern.block_size):
        return fixed_mask.right_padded(aligned(functools.partial(_checked, causal)))
    return masked


def masked(q: Float[Array, "B L H K"], parts: Sequence[Part]) -> Float[Array, "B L H K"]:
    """Attention under any pattern."""
    return strips.attend(q, parts, _strip, STRIP, ALIGNMENT)


def _strip(
    q: Float[Array, "B T H K"],
    keys: Float[Array, "B G S K"],
    values: Float[Array, "B G S K"],
    mask: Bool[Array, "B T S"],
) -> Float[Array, "B T H K"]:
    keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)
    return jax.nn.dot_product_attention(
        q, keys, values, mask=mask[:, None], scale=1.0, implementation="cudnn"
    )


def _checked(
    causal: bool, q: Float[Array, "B L H K"], parts: Sequence[Part]
) -> Float[Array, "B L H K"]:
    visibility, ends = parts[0].visibility, jnp.arange(q.shape[1])[None] + 1
    exact = fixed_mask.spans_slots(
        visibility, (0 * ends, ends) if causal else None, visibility.keys.present
    )
    return fixed_mask.either(exact, _causal if causal else _full, masked, q, parts)


def _causal(q: Float[Array, "B L H K"], parts: Sequence[Part]) -> Float[Array, "B L H K"]:
    """The padding must be on the right, where causal attention never reaches it."""
    keys, values = (x.swapaxes(1, 2) for x in parts[0][:2])
    return jax.nn.dot_product_attention(
        q, keys, values, scale=1.0, is_causal=True, implementation="cudnn"
    )


def _full(q: Float[Array, "B L H K"], parts: Sequence[Part]) -> Float[Array, "B L H K"]:
    """Moves the present keys to the front and passes their count. The queries stay in place."""
    all_keys, all_values, visibilities = zip(*parts, strict=True)
    present = jnp.hstack([visibility.keys.present for visibility in visibilities])
    order, _ = fixed_mask.present_first(present)

    def packed(arrays: Sequence[Float[Array, "B G _ K"]]) -> Float[Array, "B S G K"]:
        joined = jnp.concatenate(arrays, axis=2).swapaxes(1, 2)
        # This also discards whatever gradient cuDNN leaves beyond a row's length.
        return fixed_mask.permute(jnp.where(present[..., None, None], joined, 0), order)

    # Before 9.25, cuDNN can return NaN for a row without keys.
    key_lengths = jnp.maximum(present.sum(axis=1, dtype=jnp.int32), 1)
    lengths = jnp.stack([jnp.full_like(key_lengths, q.shape[1]), key_lengths])
    # JAX 0.10 needs the lengths to be mapped whenever `vmap` maps the queries.
    lengths = jnp.where(q[None, :, 0, 0, 0] > 0, lengths, lengths)
    return jax.nn.dot_product_attention(
        q,
        packed(all_keys),
        packed(all_values),
        scale=1.0,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
        implementation="cudnn",
    )
