"""Post-training for reflective masking (arXiv 2606.16700): predict the mask at a wrong token."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.data.rows import Batch
from mdlm.model.logits import Logits
from mdlm.objectives.base import Configurable, Context
from mdlm.objectives.parts import (
    all_but,
    block_times,
    cross_entropy,
    own,
    row_uniform,
    target_count,
)
from mdlm.sampling.denoiser import Denoiser, HistoryDenoiser, abilities, table
from mdlm.sampling.rule import nth_allowed
from mdlm.sampling.top import top_k

STEPS = 6  # T, the number of steps in a simulated repair.


class RepairExamples(NamedTuple):
    batch: Batch
    states: Int[Array, "B T L"]
    now: Int[Array, " B"]  # The index of the state to score. Earlier states are its history.
    labels: Int[Array, "B L"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reflective(Configurable):
    """Cross-entropy on one state of a simulated repair of a corrupted row.

    The label is the mask at a wrong token, and the true token everywhere else. A wrong position
    holds a wrong token until step b ~ U{1..5}, then the mask until step u ~ U{b+1..6}. A masked
    position holds the mask until step u ~ U{1..6}.

    The paper gives no corruption rates, so these are ours. In a repair, up to `max_wrong` of the
    targets are wrong and half as many are masked. With probability `generation`, a row is instead
    an unfinished generation: it has masks at a rate from [min_t, max_t] that are never revealed,
    and up to `max_wrong` / 4 of the rest are wrong.
    """

    mask_id: int
    vocab_size: int
    banned: tuple[int, ...]  # These are never used as wrong tokens.
    min_t: float = 1e-3
    max_t: float = 1.0
    max_wrong: float = 0.3
    generation: float = 0.5
    wrong_tokens: str = "uniform"
    block_size: int = 0

    options: ClassVar = ("model.history",)
    post_trains: ClassVar = True

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        require(config.init, "init", "the run folder of the model to post-train")

    @classmethod
    def abilities(cls, config: ConfigDict) -> set[str]:
        return {"reflect"}

    @property
    def needs_frozen(self) -> bool:
        return self.wrong_tokens == "model"

    def corrupt(
        self, key: PRNGKeyArray, batch: Batch, context: Context = Context()
    ) -> RepairExamples:
        tokens, shape = jnp.asarray(batch.tokens), batch.tokens.shape
        keys = jax.random.split(key, 7)
        kind, level, age = row_uniform(keys[0], (shape[0], 3)).T[:, :, None]
        spread = block_times(keys[1], shape, self.block_size)
        generates = kind < self.generation
        unfinished = self.min_t + (self.max_t - self.min_t) * spread
        mask_rate = jnp.where(generates, unfinished, level**2 * self.max_wrong / 2)
        wrong_rate = self.max_wrong * jnp.where(generates, level**2 / 4, spread)
        masked = batch.targets & (row_uniform(keys[2], shape) < mask_rate)
        wrong = batch.targets & ~masked & (row_uniform(keys[3], shape) < wrong_rate)

        b = jnp.where(wrong, 1 + (row_uniform(keys[4], shape) * (STEPS - 1)).astype(int), 0)
        u = b + 1 + (row_uniform(keys[5], shape) * (STEPS - b)).astype(int)
        u = jnp.where(masked & generates, STEPS, jnp.where(masked | wrong, u, 0))
        mistakes = self.mistakes(keys[6], batch, masked | wrong, context)
        t = jnp.arange(STEPS)[None, :, None]
        states = jnp.where(t < u[:, None], self.mask_id, tokens[:, None])
        states = jnp.where(t < b[:, None], mistakes[:, None], states)
        now = (age * STEPS).astype(int)
        return RepairExamples(batch, states, now[:, 0], jnp.where(now < b, self.mask_id, tokens))

    def mistakes(
        self, key: PRNGKeyArray, batch: Batch, hidden: Bool[Array, "B L"], context: Context
    ) -> Int[Array, "B L"]:
        """Draws a wrong token for each position, uniformly or from the frozen model's top 50."""
        allowed = all_but((*self.banned, self.mask_id), self.vocab_size)
        tokens = jnp.asarray(batch.tokens)
        if not self.needs_frozen:
            ranks, skipped = jnp.cumsum(allowed), allowed[tokens]
            rank = (row_uniform(key, tokens.shape) * (ranks[-1] - skipped)).astype(int)
            return nth_allowed(allowed, rank + (skipped & (rank >= ranks[tokens] - 1)))

        def likeliest(logits: Float[Array, "B n V"], tokens: Int[Array, "B n"]) -> Any:
            others = allowed[None, None] & (
                jnp.arange(allowed.size)[None, None] != tokens[..., None]
            )
            logits = jnp.where(others, logits, -jnp.inf)
            return jax.vmap(lambda row: top_k(row, min(50, allowed.size)))(logits)

        query = batch.query(jnp.where(hidden, self.mask_id, tokens))
        logits, top = Logits.of(context.teacher, query).map(likeliest, tokens)
        choice = jax.vmap(jax.random.categorical)(jax.random.split(key, len(logits)), logits)
        return own(top, choice)

    def loss(
        self, model: Denoiser, noised: RepairExamples
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        batch, states, now, labels = noised
        shown = jnp.take_along_axis(states, now[:, None, None], axis=1)[:, 0]
        query = batch.query(shown)
        if "history" in abilities(model):
            query = query._replace(memory=_memory(model, states, now))
        nll = Logits.of(model, query).map(cross_entropy, labels)
        return jnp.where(batch.targets, nll, 0).sum(), target_count(batch)


def _memory(
    model: Denoiser, states: Int[Array, "B T L"], now: Int[Array, " B"]
) -> Float[Array, "B L D"]:
    memory = jnp.zeros_like(table(model)[states[:, 0]])
    for t in range(STEPS - 1):
        memory = jnp.where(
            t < now[:, None, None],
            cast(HistoryDenoiser, model).remember(memory, states[:, t]),
            memory,
        )
    return memory
