"""Trajectory distillation: CDLM's two terms (arXiv 2511.19269) and dParallel's (2509.26488)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.objectives.base import Context, RolloutSampler
from mdlm.objectives.rollouts import (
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
from mdlm.sampling import Prediction, Row, Rule, setting
from mdlm.sampling.denoiser import Denoiser

_COOL = 0.5  # The softmax temperature for the entropy in the certainty term.


class InBlocks(Rule):
    """Makes a teacher finish one block of positions before it begins the next."""

    alters_probabilities: ClassVar = False

    span: int = setting(1, low=1)

    def propose(self, state: None, row: Row, prediction: Prediction) -> Prediction:
        block = row.positions // self.span
        now = block == block.min(where=prediction.candidates, initial=block.max())
        return prediction._replace(candidates=prediction.candidates & (now | row.last_step))


def _teachers_block(config: ConfigDict) -> int:
    """Returns the size of the blocks that the teacher decodes in turn, or 0 for any order."""
    return config.model.block_size or config.objective.span * config.objective.in_blocks


class TrajectoryExamples(NamedTuple):
    """An early and a late state of one trajectory, which is the teacher's decoding of a row."""

    early: Int[Array, "B L"]
    late: Int[Array, "B L"]
    tokens: Int[Array, "B L"]  # The final tokens of the trajectory.
    q: Targets
    between: Float[Array, "B L"]  # Loss weights of the positions revealed between the two states.
    beyond: Float[Array, "B L"]  # Loss weights of the positions masked in both states.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trajectory(Distillation):
    """Trains the student on two states of the teacher's decoding trajectory.

    The early state shows the first j tokens that the teacher revealed, and the late state completes
    the current block. A block is `span` positions if the teacher decoded `in_blocks`, and otherwise
    `span` consecutively revealed tokens. A `span` of 0 is the whole row.

    Let p be the student's prediction at the early state, and q the teacher's. A position revealed
    between the states costs KL(q || p), plus `certainty` times the entropy of p at temperature 0.5
    if its argmax is correct. A position masked in both costs `consistency` times KL(p_late || p).
    """

    span: int = 0
    in_blocks: bool = False
    consistency: float = 0.5
    certainty: float = 0.0
    updates: int = 1
    needs_frozen: ClassVar[bool] = True

    @classmethod
    def settings(cls, config: ConfigDict) -> dict[str, Any]:
        size = _teachers_block(config)
        return {"span": size or config.objective.span, "in_blocks": size > 0}

    @classmethod
    def rollout_sampler(cls, config: ConfigDict, step: int) -> RolloutSampler:
        """Returns the teacher's sampler, which is greedy on even training steps."""
        section, size = config.rollout, _teachers_block(config)
        stack = [*section.sampler.split("+"), *([InBlocks(span=size)] if size else [])]
        temperature = section.temperature * (step % 2)
        return RolloutSampler(stack, {"steps": section.steps, "temperature": temperature})

    def corrupt(
        self, key: PRNGKeyArray, batch: Rollouts, context: Context = Context()
    ) -> TrajectoryExamples:
        phase = phases(key, (len(batch.order), 1), context.update, self.updates)
        shown = (phase[:, 0] * batch.written.sum(axis=1)).astype(int)
        return self.pair(batch, shown, context.teacher)

    def pair(
        self, rollouts: Rollouts, shown: Int[Array, " B"], teacher: Denoiser
    ) -> TrajectoryExamples:
        tokens, order, written = rollouts.tokens, rollouts.order, rollouts.written
        length = order.shape[1]
        rank = order.argsort(axis=1).argsort(axis=1) - (order < 0).sum(axis=1, keepdims=True)
        block = (jnp.arange(length)[None] if self.in_blocks else rank) // (self.span or length)
        now = jnp.where(rank == shown[:, None], block, 0).max(axis=1, keepdims=True)
        early = rank >= shown[:, None]
        late = early & ((block > now) | ~written)
        return TrajectoryExamples(
            early=jnp.where(early, teacher.mask_id, tokens),
            late=jnp.where(late, teacher.mask_id, tokens),
            tokens=tokens,
            q=rollouts.targets(teacher),
            between=mean_over(early & ~late),
            beyond=mean_over(late & written),
        )

    def loss(
        self, model: Denoiser, noised: TrajectoryExamples
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        # Later blocks see the masks in earlier ones. With clean context, both states would agree.
        log_p, log_late = predict(model, noised.early, whole(noised.early)), None
        if self.consistency and self.span:
            log_late = predict(model, noised.late, whole(noised.late))
            log_late = log_late._replace(hidden=jax.lax.stop_gradient(log_late.hidden))
        weights = noised.between, noised.beyond
        terms = log_p.map(self.terms, noised.q.log_probs(), log_late, noised.tokens, *weights)
        return by_rows(terms)

    def terms(
        self,
        log_p: Float[Array, "B n V"],
        log_q: Float[Array, "B n V"],
        log_late: Float[Array, "B n V"] | None,
        tokens: Int[Array, "B n"],
        between: Float[Array, "B n"],
        beyond: Float[Array, "B n"],
    ) -> Float[Array, "B n"]:
        """Returns the weighted loss at each position of a chunk."""
        right = log_p.argmax(axis=-1) == tokens
        cooled = jax.nn.log_softmax(jnp.maximum(log_p, -1e4) / _COOL)
        entropy = -(jnp.exp(cooled) * cooled).sum(axis=-1)
        terms = between * (divergence(log_q, log_p) + self.certainty * right * entropy)
        if log_late is not None:
            terms += self.consistency * beyond * divergence(jax.lax.stop_gradient(log_late), log_p)
        return terms
