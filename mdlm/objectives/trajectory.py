"""Trajectory distillation: CDLM's two terms (arXiv 2511.19269) and dParallel's (2509.26488)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.objectives import Context, RolloutSampler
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

_COOL = 0.5  # The temperature at which the certainty term takes the entropy.


class InBlocks(Rule):
    """Makes a teacher finish one block of positions before it begins the next."""

    alters_probabilities: ClassVar = False

    span: int = setting(1, low=1)

    def propose(self, state: None, row: Row, prediction: Prediction) -> Prediction:
        block = row.positions // self.span
        now = block == block.min(where=prediction.candidates, initial=block.max())
        return prediction._replace(candidates=prediction.candidates & (now | row.last_step))


def _teachers_block(config: ConfigDict) -> int:
    """The positions that a trajectory finishes before the next ones. 0 is any order."""
    return config.model.block_size or config.objective.span * config.objective.in_blocks


class TrajectoryExamples(NamedTuple):
    """Two states of one trajectory."""

    early: Int[Array, "B L"]
    late: Int[Array, "B L"]
    tokens: Int[Array, "B L"]  # As the trajectory ends.
    q: Targets
    between: Float[Array, "B L"]  # Weights of the positions that are revealed between the two.
    beyond: Float[Array, "B L"]  # Of those that are masked in both.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trajectory(Distillation):
    """The early state shows the teacher's first j reveals, and the late one ends their block.

    With p the prediction on the early state, a position between them costs KL(q || p), plus
    `certainty` times the entropy of the cooled p if its argmax is right. One masked in both costs
    `consistency` times KL(p_late || p). A block is `span` positions if the teacher wrote
    `in_blocks`, and else `span` reveals. 0 is the whole row.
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
        """Every other step's trajectories are greedy."""
        section, size = config.rollout, _teachers_block(config)
        stack = [*section.sampler.split("+"), *([InBlocks(span=size)] if size else [])]
        temperature = section.temperature * (step % 2)
        return RolloutSampler(stack, {"steps": section.steps, "temperature": temperature})

    def corrupt(
        self, key: PRNGKeyArray, batch: Rollouts, context: Context = Context()
    ) -> TrajectoryExamples:
        phase = phases(key, (len(batch.order), 1), context.update, self.updates)
        shown = (phase[:, 0] * batch.written.sum(axis=1)).astype(int)
        return self.pair(batch, shown, context.frozen)

    def pair(self, rollouts: Rollouts, shown: Int[Array, " B"], teacher: Any) -> TrajectoryExamples:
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
        self, model: Any, noised: TrajectoryExamples
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        # Later blocks read the masks of earlier ones. Reading clean ones, they would never differ.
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
        """The weighted loss at each of a chunk's positions."""
        right = log_p.argmax(axis=-1) == tokens
        cooled = jax.nn.log_softmax(jnp.maximum(log_p, -1e4) / _COOL)
        entropy = -(jnp.exp(cooled) * cooled).sum(axis=-1)
        terms = between * (divergence(log_q, log_p) + self.certainty * right * entropy)
        if log_late is not None:
            terms += self.consistency * beyond * divergence(jax.lax.stop_gradient(log_late), log_p)
        return terms
