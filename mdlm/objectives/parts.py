"""Helpers for losses: random draws that do not depend on the batch, and log-probabilities."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, Real

from mdlm.data.rows import Batch


def stratified(offset: Float[Array, ""], count: int) -> Float[Array, " count"]:
    """Returns evenly spaced points in [0, 1). Each is uniformly distributed if `offset` is."""
    return (offset + jnp.arange(count) / count) % 1


def row_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "B L"]:
    """Returns uniform noise in which a row does not depend on the batch's size or padding."""
    return jax.vmap(lambda k: jax.random.uniform(k, shape[1:]))(jax.random.split(key, shape[0]))


def block_times(key: PRNGKeyArray, shape: tuple[int, ...], block_size: int) -> Float[Array, "B L"]:
    """Returns a time in [0, 1) per block, stratified over rows. Size 0 makes the row one block."""
    rows, length = shape
    offsets = jax.random.uniform(key, (length,))[jnp.arange(length) // (block_size or length)]
    return jax.vmap(stratified, (0, None), 1)(offsets, rows)


def all_but(ids: tuple[int, ...], size: int) -> Bool[Array, " V"]:
    return jnp.ones(size, bool).at[jnp.array(ids)].set(False)


def log_probs_of(
    logits: Float[Array, "B L V"], allowed: Bool[Array, " V"]
) -> Float[Array, "B L V"]:
    return jax.nn.log_softmax(jnp.where(allowed[None, None], logits.astype(jnp.float32), -jnp.inf))


def own(values: Real[Array, "B L V"], tokens: Int[ArrayLike, "B L"]) -> Real[Array, "B L"]:
    """Returns the entry of `values` for the given token at each position."""
    return jnp.take_along_axis(values, jnp.asarray(tokens)[..., None], axis=-1)[..., 0]


def cross_entropy(
    logits: Float[Array, "B L V"], tokens: Int[ArrayLike, "B L"], mask_id: int = -1
) -> Float[Array, "B L"]:
    """Returns the cross-entropy at each position, leaving `mask_id` out of the softmax if given."""
    ids = jnp.arange(logits.shape[-1])[None, None]
    logits = jnp.where(ids != mask_id, logits.astype(jnp.float32), -jnp.inf)
    # Select with a sum, since the gradient of a gather is a scatter over all the logits.
    return jax.nn.logsumexp(logits, -1) - logits.sum(
        -1, where=ids == jnp.asarray(tokens)[..., None]
    )


def target_count(batch: Batch) -> Float[Array, ""]:
    """Returns the number of targets. Losses divide by it, since the number of masks is random."""
    return jnp.sum(batch.targets, dtype=jnp.float32)
