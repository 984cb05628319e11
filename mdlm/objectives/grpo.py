"""diffu-GRPO (d1, arXiv 2504.12216): a clipped policy gradient on a one-pass likelihood.

In the shapes, P is the number of prompts and G is the number of rollouts per prompt (a group).
"""

import dataclasses
from functools import partial
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.objectives.base import Context
from mdlm.objectives.parts import row_uniform
from mdlm.objectives.rollouts import FromDecoding, Rollouts, by_rows, mean_over, predict, whole
from mdlm.sampling.denoiser import Denoiser, abilities


def advantages(rewards: Float[np.ndarray, "P G"]) -> Float[np.ndarray, "P G"]:
    """Returns each reward minus its group's mean, and exactly 0 if a group's rewards are equal."""
    shifted = rewards - rewards[:, :1]
    return shifted - shifted.mean(axis=1, keepdims=True)


class MaskedGroup(NamedTuple):
    """The masked inputs, which the current, old and reference models all score."""

    tokens: Int[Array, "P G L"]
    shown: Int[Array, "P L"]  # The masked row, which is the same for a prompt's whole group.
    earlier: Int[Array, "P G L"]  # The context for later blocks, with the completion unmasked.

    def log_probs(self, model: Denoiser) -> Float[Array, "P G L"]:
        """Returns each token's log-probability. Without blocks, a group shares one pass."""
        prompts, group, length = self.tokens.shape
        copies = group if "blocks" in abilities(model) else 1
        earlier = whole(self.earlier[:, :copies].reshape(-1, length))
        log_probs = predict(model, self.shown.repeat(copies, axis=0), earlier)
        # Each position of a pass scores the tokens of all the rollouts that share the pass.
        tokens = self.tokens.reshape(prompts * copies, -1, length).swapaxes(1, 2)
        chosen = log_probs.map(partial(jnp.take_along_axis, axis=-1), tokens)
        return chosen.swapaxes(1, 2).reshape(self.tokens.shape)


class GrpoExamples(NamedTuple):
    view: MaskedGroup
    old: Float[Array, "P G L"]
    reference: Float[Array, "P G L"] | None
    advantage: Float[Array, "P G 1"]
    weight: Float[Array, "P G L"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Grpo(FromDecoding):
    """The GRPO loss: -min(r A, clip(r) A) + kl_weight (exp(d) - d - 1) per token.

    Tokens count up to the first stop token. A is the advantage, r = exp(l - l_old) and d = l_ref -
    l. Each log-probability l comes from one pass in which the whole completion is masked, and each
    prompt token is masked with probability `prompt_mask`.
    """

    clip: float = 0.5
    kl_weight: float = 0.04
    prompt_mask: float = 0.15

    rewarded: ClassVar = True

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        super().check(config, require)
        rollout = config.rollout
        require(rollout.group >= 2, "rollout.group", "2 or more, to compare rewards in")
        require(rollout.temperature, "rollout.temperature", "more than 0, or a group is all alike")
        require(config.objective.prompt_mask < 1, "objective.prompt_mask", "less than 1")

    @property
    def needs_frozen(self) -> bool:
        return self.kl_weight > 0

    def corrupt(
        self, key: PRNGKeyArray, batch: Rollouts, context: Context = Context()
    ) -> GrpoExamples:
        assert batch.advantage is not None and context.before is not None
        shape, mask_id = (*batch.advantage.shape, -1), context.before.mask_id
        tokens, given = batch.tokens.reshape(shape), batch.order.reshape(shape)[:, 0] < 0
        hidden = given & (row_uniform(key, given.shape) < self.prompt_mask)
        earlier = jnp.where(hidden[:, None], mask_id, tokens)
        view = MaskedGroup(tokens, jnp.where(given, earlier[:, 0], mask_id), earlier)
        return GrpoExamples(
            view=view,
            old=view.log_probs(context.before),
            reference=view.log_probs(context.teacher) if self.needs_frozen else None,
            advantage=batch.advantage[..., None],
            weight=mean_over(batch.kept.reshape(shape)),
        )

    def loss(
        self, model: Denoiser, noised: GrpoExamples
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        view, old, reference, advantage, weight = noised
        # Log-probabilities at unscored positions are arbitrary, and could overflow `exp`.
        now = view.log_probs(model)
        ratio = jnp.exp(jnp.where(weight > 0, now - old, 0))
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        terms = -jnp.minimum(ratio * advantage, clipped * advantage)
        if reference is not None:
            gap = jnp.where(weight > 0, reference - now, 0)
            terms += self.kl_weight * (jnp.expm1(gap) - gap)
        return by_rows(weight * terms)
