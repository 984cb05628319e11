"""Masked diffusion (MDLM, arXiv 2406.07524) and its likelihood bound (LLaDA, arXiv 2502.09992)."""

import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.core.sizes import round_up
from mdlm.data.rows import Batch
from mdlm.model.logits import Logits
from mdlm.objectives.base import Configurable, Context
from mdlm.objectives.parts import block_times, cross_entropy, row_uniform, stratified, target_count
from mdlm.sampling import Denoiser, best
from mdlm.sampling.schedules import SCHEDULES, Schedule


class Noised(NamedTuple):
    """A batch, the positions to mask in it, and each one's weight in the loss."""

    batch: Batch
    masked: Bool[Array, "B L"]
    weight: Float[Array, "B #L"]
    lookahead: Int[Array, "B 1"] | None = None


def masked_nll(model: Denoiser, noised: Noised) -> Float[Array, "B L"]:
    """Returns the weighted cross-entropy at masked positions, and 0 elsewhere."""
    tokens = noised.batch.tokens
    query = noised.batch.query(jnp.where(noised.masked, model.mask_id, tokens))
    query = query._replace(lookahead=noised.lookahead)
    nll = Logits.of(model, query).map(partial(cross_entropy, mask_id=model.mask_id), tokens)
    return noised.weight * jnp.where(noised.masked, nll, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Masked(Configurable):
    """The masked diffusion loss.

    It masks each target with probability 1 - alpha_t, and weights its cross-entropy by -alpha'_t /
    (1 - alpha_t). Each block has its own t. The loss is divided by the number of targets, not of
    masks. A block that draws no mask contributes 0, since forcing one would bias the loss.

    Over `anneal_steps`, attention widens from causal to bidirectional (arXiv 2410.17891).
    """

    schedule: str | Schedule = "linear"
    min_t: float = 1e-3
    max_t: float = 1.0
    weighted: bool = True
    block_size: int = 0
    anneal_steps: int = 0
    needs_frozen: ClassVar[bool] = False

    options: ClassVar = "objective.anneal_steps", "objective.prompt_dropout"

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        anneals = config.objective.anneal_steps and config.model.block_size
        require(not anneals, "objective.anneal_steps", "0, as it is for full-sequence training")

    def corrupt(self, key: PRNGKeyArray, batch: Batch, context: Context = Context()) -> Noised:
        time_key, mask_key = jax.random.split(key)
        shape = batch.tokens.shape
        schedule = SCHEDULES[self.schedule] if isinstance(self.schedule, str) else self.schedule
        t = self.min_t + (self.max_t - self.min_t) * block_times(time_key, shape, self.block_size)
        masked = (row_uniform(mask_key, shape) < schedule.mask_rate(t)) & batch.targets
        noised = Noised(batch, masked, schedule.weight(t) if self.weighted else jnp.ones(shape))
        if not self.anneal_steps:
            return noised
        reach = shape[1] * jnp.minimum(context.step, self.anneal_steps) // self.anneal_steps
        return noised._replace(lookahead=jnp.full((shape[0], 1), reach))

    def loss(self, model: Denoiser, noised: Noised) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return masked_nll(model, noised).sum(), target_count(noised.batch)

    def bound(
        self,
        model: Denoiser,
        batch: Batch,
        keys: Key[Array, " B"],
        draw: Int[Array, ""],
        draws: int,
    ) -> Float[Array, "B L"]:
        """Returns one unbiased sample of the NLL averaged over all decoding orders in each block.

        It masks exactly k of a block's n targets and weights them by n/k. The draws spread k evenly
        over 1..n. This has far less variance than the training loss, and holds for any schedule.
        """
        length = batch.tokens.shape[1]
        size = self.block_size or length

        def mask_row(key: PRNGKeyArray, targets: Bool[Array, " L"]) -> tuple[Array, Array]:
            count_key, order_key = jax.random.split(key)
            blocks = jnp.pad(targets, (0, round_up(length, size) - length)).reshape(-1, size)
            offsets = jax.random.uniform(count_key, blocks.shape[:1])
            share = jax.vmap(stratified, (0, None))(offsets, draws)[:, draw]
            n = blocks.sum(axis=1)
            k = jnp.clip(1 + (n * share).astype(int), 1, jnp.maximum(n, 1))
            noise = jax.random.uniform(jax.random.fold_in(order_key, draw), blocks.shape)
            return jax.vmap(best)(noise, blocks, k).ravel()[:length], (n / k).repeat(size)[:length]

        masked, weight = jax.vmap(mask_row)(keys, jnp.asarray(batch.targets))
        return masked_nll(model, Noised(batch, masked, weight))
