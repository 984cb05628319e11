"""Progressive distillation (SDTT, arXiv 2410.21035): trains a student to sample in fewer steps.

One step of the student learns to match several steps of the teacher.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.core.errors import InputError
from mdlm.data.rows import Batch
from mdlm.objectives.base import Context, RolloutSampler
from mdlm.objectives.parts import block_times, row_uniform
from mdlm.objectives.rollouts import (
    NEVER,
    Distillation,
    Rollouts,
    Targets,
    by_rows,
    divergence,
    mean_over,
    phases,
    predict,
    whole,
)
from mdlm.objectives.rounds import Rounds
from mdlm.sampling.denoiser import Denoiser
from mdlm.sampling.draw import categorical


class ProgressiveExamples(NamedTuple):
    batch: Batch  # The clean rows.
    shown: Int[Array, "B L"]
    q: Targets
    weight: Float[Array, "B L"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Progressive(Distillation):
    """The mean divergence between the student and the teacher's targets q at masked positions.

    Each block is scored at its own partly decoded state. A mask's q is the teacher's prediction at
    the step that revealed it, or else at the last of its `teacher_steps`. With `teacher_steps=0`
    the teacher decodes to the end, so every mask is revealed.

    The states of ancestral sampling look like noised data, so they are made from a `Batch`. Other
    samplers leave masks where the model is unsure, so their states are taken from `Rollouts`.
    """

    rounds: Rounds
    teacher_steps: int = 2
    divergence: str = "reverse"
    block_size: int = 0
    updates: int = 1
    needs_frozen: ClassVar[bool] = True

    @classmethod
    def settings(cls, config: ConfigDict) -> dict[str, Any]:
        return {"rounds": cls.schedule_rounds(config)}

    @classmethod
    def schedule_rounds(cls, config: ConfigDict) -> Rounds:
        return Rounds(config.objective.rounds, config.objective.round_steps)

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        super().check(config, require)
        rounds = config.objective.rounds
        counts = rounds and all(type(n) is int and 0 < n < 2**24 for n in rounds)
        require(counts, "objective.rounds", "the student's steps in each round, as in (16,8,4)")
        require(config.objective.round_steps, "objective.round_steps", "more than 0")
        fix = "ancestral or confidence, which take a set number of steps"
        require(config.sampler.name in ("ancestral", "confidence"), "sampler.name", fix)

    @classmethod
    def check_teacher(cls, config: ConfigDict, teacher: ConfigDict, name: str) -> None:
        super().check_teacher(config, teacher, name)
        if config.model.block_size != teacher.model.block_size:
            raise InputError(
                f"the teacher {name} has model.block_size={teacher.model.block_size}; keep that, "
                "or change it by the recipe's :trajectory variant"
            )

    @classmethod
    def rollout_sampler(cls, config: ConfigDict, step: int) -> RolloutSampler | None:
        if not config.objective.teacher_steps:
            return super().rollout_sampler(config, step)
        steps = cls.schedule_rounds(config).steps(step) * config.objective.teacher_steps
        on_data = config.sampler.name == "ancestral"
        return None if on_data else RolloutSampler(None, {"steps": steps})

    def corrupt(
        self, key: PRNGKeyArray, batch: Batch | Rollouts, context: Context = Context()
    ) -> ProgressiveExamples:
        if isinstance(batch, Rollouts):
            return (self.along if self.teacher_steps else self.to_the_end)(key, batch, context)
        time_key, mask_key, walk_key = jax.random.split(key, 3)
        shape = batch.tokens.shape
        t = 1 - block_times(time_key, shape, self.block_size)
        masked = batch.targets & (row_uniform(mask_key, shape) < t)
        steps = self.steps_a_block(context, shape[1])
        return self.walk(walk_key, context.teacher, batch, masked, t * steps * self.teacher_steps)

    def walk(
        self,
        key: PRNGKeyArray,
        teacher: Denoiser,
        batch: Batch,
        masked: Bool[Array, "B L"],
        steps_left: Float[Array, "B L"],
    ) -> ProgressiveExamples:
        """Builds targets by ancestral teacher steps of size Δ from t. `steps_left` is t / Δ."""
        start = shown = jnp.where(masked, teacher.mask_id, batch.tokens)
        log_probs = predict(teacher, shown, batch)
        q = Targets.of(teacher, log_probs)
        for done, step_key in enumerate(jax.random.split(key, self.teacher_steps - 1)):
            coin_key, token_key = jax.random.split(step_key)
            keys = jax.random.key_data(jax.random.split(token_key, masked.shape))
            drawn = log_probs.map(_draw, keys)
            reveals = row_uniform(coin_key, masked.shape) * (steps_left - done) < 1
            shown = jnp.where(reveals & (shown == teacher.mask_id), drawn, shown)
            log_probs = predict(teacher, shown, batch)
            q = q.updated(shown == teacher.mask_id, log_probs)
        return ProgressiveExamples(batch, start, q, mean_over(masked))

    def along(self, key: PRNGKeyArray, rollouts: Rollouts, context: Context) -> ProgressiveExamples:
        """Builds targets from a rollout's state after a multiple of `teacher_steps` steps."""
        tokens, order, written = rollouts.tokens, rollouts.order, rollouts.written
        rows, length = order.shape
        size, stride, teacher = self.block_size or length, self.teacher_steps, context.teacher
        blocks = order.reshape(rows, -1, size), written.reshape(rows, -1, size)
        first = blocks[0].min(axis=-1, where=blocks[1], initial=NEVER)
        last = blocks[0].max(axis=-1, where=blocks[1], initial=-1)
        strides = jnp.maximum(last - first, 0) // stride + 1
        chosen = (phases(key, first.shape, context.update, self.updates) * strides).astype(int)
        begin = (first + stride * chosen).repeat(size, axis=1)

        masked, later = order >= begin, order >= begin + stride - 1
        log_probs = predict(teacher, jnp.where(later, teacher.mask_id, tokens), whole(tokens))
        q = rollouts.targets(teacher).updated(later, log_probs)
        shown = jnp.where(masked, teacher.mask_id, tokens)
        return ProgressiveExamples(whole(tokens), shown, q, mean_over(masked & written))

    def to_the_end(
        self, key: PRNGKeyArray, rollouts: Rollouts, context: Context
    ) -> ProgressiveExamples:
        """Builds targets from a state that the student would reach after a whole number of steps.

        The state reveals that many steps' worth of tokens, in the teacher's order.
        """
        q = rollouts.targets(context.teacher)
        rows, length = rollouts.order.shape
        size = self.block_size or length
        blocks = rows, length // size, size
        doubt = -q.log_probs().map(lambda log_q: log_q.max(axis=-1)).reshape(blocks)
        order, written = rollouts.order.reshape(blocks), rollouts.written.reshape(blocks)
        rank = jnp.lexsort((doubt, order)).argsort() - (order < 0).sum(axis=-1, keepdims=True)
        steps = self.steps_a_block(context, length)
        done = jnp.floor(phases(key, blocks[:2], context.update, self.updates) * steps)
        masked = (rank >= (done / steps * written.sum(axis=-1))[..., None]).reshape(rows, length)
        scored = masked & rollouts.written
        shown = jnp.where(masked, context.teacher.mask_id, rollouts.tokens)
        # Weight rows equally. Otherwise the last steps, which have few masks, would hardly count.
        weight = scored / jnp.maximum(scored.sum(axis=1, keepdims=True), 1)
        return ProgressiveExamples(whole(rollouts.tokens), shown, q, weight)

    def steps_a_block(self, context: Context, length: int) -> Float[Array, ""]:
        blocks = length // (self.block_size or length)
        return jnp.maximum(self.rounds.traced_steps(context.step) / blocks, 1)

    def loss(
        self, model: Denoiser, noised: ProgressiveExamples
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        batch, shown, q, weight = noised
        log_p, log_q = predict(model, shown, batch), q.log_probs()
        kl = divergence if self.divergence == "reverse" else lambda p, q: divergence(q, p)
        return by_rows(weight * log_p.map(kl, log_q))


def _draw(log_probs: Float[Array, "B n V"], keys: UInt32[Array, "B n _"]) -> Int[Array, "B n"]:
    return jax.vmap(categorical)(jax.random.wrap_key_data(keys), log_probs)
