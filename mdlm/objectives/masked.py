"""Masked diffusion (MDLM, arXiv 2406.07524) and its likelihood bound (LLaDA, arXiv 2502.09992)."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray

from mdlm.data.sources import Batch
from mdlm.sampling import Denoiser, Query, best
from mdlm.sampling.schedules import SCHEDULES


class Noised(NamedTuple):
    batch: Batch
    masked: Bool[Array, "B L"]
    weight: Float[Array, " B"]


def masked_nll(model: Denoiser, noised: Noised) -> Float[Array, " B"]:
    """Each row's weight times the cross-entropy of its masks. The mask is no possible answer."""
    tokens, present, _ = noised.batch
    query = Query.of(jnp.where(noised.masked, model.mask_id, tokens), jnp.asarray(present))
    logits = model(query, tokens.shape[1]).astype(jnp.float32)
    is_mask = jnp.arange(logits.shape[-1]) == model.mask_id
    log_probs = jax.nn.log_softmax(jnp.where(is_mask[None, None], -jnp.inf, logits))
    nll = -jnp.take_along_axis(log_probs, tokens[..., None], axis=-1)[..., 0]
    return noised.weight * jnp.where(noised.masked, nll, 0).sum(axis=-1)


def stratified(offset: Float[Array, ""], count: int) -> Float[Array, " count"]:
    """Evenly spaced points of [0, 1), each uniform if `offset` is."""
    return (offset + jnp.arange(count) / count) % 1


def row_uniform(key: PRNGKeyArray, shape: tuple[int, int]) -> Float[Array, "B L"]:
    """Noise in which a row does not depend on the size or the padding of its batch."""
    return jax.vmap(lambda k: jax.random.uniform(k, shape[1:]))(jax.random.split(key, shape[0]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Masked:
    """Masks each target with probability 1 - alpha_t, and weighs it by -alpha'_t / (1 - alpha_t).

    The count is the number of targets, not of masks. A row that draws no mask costs 0: forcing one
    would bias the loss.
    """

    schedule: str = "linear"
    min_t: float = 1e-3
    max_t: float = 1.0
    weighted: bool = True
    needs_frozen: ClassVar[bool] = False

    def times(self, offset: Float[Array, ""], rows: int) -> Float[Array, " rows"]:
        return self.min_t + (self.max_t - self.min_t) * stratified(offset, rows)

    def corrupt(self, key: PRNGKeyArray, batch: Batch, frozen: None = None) -> Noised:
        rows, length = batch.tokens.shape
        time_key, mask_key = jax.random.split(key)
        t = self.times(jax.random.uniform(time_key), rows)
        noise = row_uniform(mask_key, (rows, length))
        schedule = SCHEDULES[self.schedule]
        masked = (noise < schedule.mask_rate(t)[:, None]) & batch.targets
        return Noised(batch, masked, schedule.weight(t) if self.weighted else jnp.ones(rows))

    def loss(self, model: Denoiser, noised: Noised) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return masked_nll(model, noised).sum(), jnp.sum(noised.batch.targets, dtype=jnp.float32)


@jax.jit(static_argnames="draws")
def nll_bound(
    model: Denoiser, batch: Batch, keys: Key[Array, " B"], draws: int
) -> Float[Array, "draws B"]:
    """Unbiased draws of each row's NLL averaged over all decoding orders, with one key a row.

    A draw masks exactly k of the n targets and weighs them by n/k. The draws spread k evenly over
    1..n. That has far less variance than the training loss, and holds for any schedule.
    """

    def mask_row(
        key: PRNGKeyArray, targets: Bool[Array, " L"], draw: Int[Array, ""]
    ) -> tuple[Bool[Array, " L"], Float[Array, ""]]:
        count_key, order_key = jax.random.split(key)
        n = targets.sum()
        share = stratified(jax.random.uniform(count_key), draws)[draw]
        k = jnp.clip(1 + (n * share).astype(int), 1, jnp.maximum(n, 1))
        noise = jax.random.uniform(jax.random.fold_in(order_key, draw), targets.shape)
        return best(noise, targets, k), n / k

    def score(draw: Int[Array, ""]) -> Float[Array, " B"]:
        masked, weight = jax.vmap(mask_row, (0, 0, None))(keys, jnp.asarray(batch.targets), draw)
        return masked_nll(model, Noised(batch, masked, weight))

    return jax.lax.map(score, jnp.arange(draws))
