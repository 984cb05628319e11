"""What a sampling rule sees, and the hooks that it may fill in.

A rule sees one row. The loop maps it over the batch, and only the loop writes tokens.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PRNGKeyArray, Real

from .settings import Settings


class Row(NamedTuple):
    """One row's window, as the step found it."""

    tokens: Int[Array, " W"]
    positions: Int[Array, " W"]
    editable: Bool[Array, " W"]
    block: Bool[Array, " W"]  # The editable positions of the current block.
    masked: Bool[Array, " W"]  # The masks of the current block.
    step: Int[Array, ""]  # Steps so far, in all blocks.
    steps: Int[Array, ""]  # S: the `steps` setting, or else one per editable position.
    block_step: Int[Array, ""]
    block_steps: Int[Array, ""]  # This block's share of S.
    filling: Bool[Array, ""]  # The step cap is reached, and this pass fills what is left.
    is_stop: Bool[Array, " V"]
    key: PRNGKeyArray  # Differs by row, step and rule.

    def keys(self) -> Key[Array, " W"]:
        """One key per position, which does not depend on the padding around it."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key, self.positions)

    def uniform(self) -> Float[Array, " W"]:
        return jax.vmap(jax.random.uniform)(self.keys())

    @property
    def last_step(self) -> Bool[Array, ""]:
        return self.block_step >= self.block_steps - 1

    @property
    def quota(self) -> Int[Array, ""]:
        """LLaDA's even share: the block's masks over its steps, with the remainder first."""
        share, remainder = jnp.divmod(self.block.sum(), self.block_steps)
        quota = jnp.maximum(share + (self.block_step < remainder), 1)
        return jnp.where(self.last_step, self.masked.sum(), quota)


class Prediction(NamedTuple):
    """What one pass says about one row's window."""

    logits: Float[Array, "W V"]  # Raw: nothing is banned.
    log_probs: Float[Array, "W V"]  # Untempered, and -inf at the mask and other banned tokens.
    proposal: Int[Array, " W"]
    candidates: Bool[Array, " W"]  # The masks that may take their proposal on this step.

    @property
    def probs(self) -> Float[Array, "W V"]:
        return jnp.exp(self.log_probs)

    @property
    def confidence(self) -> Float[Array, " W"]:
        """The probability of the proposal."""
        return jnp.exp(pick(self.log_probs, self.proposal))

    @property
    def top_prob(self) -> Float[Array, " W"]:
        return jnp.exp(self.log_probs.max(axis=-1))

    @property
    def entropy(self) -> Float[Array, " W"]:
        return jax.scipy.special.entr(self.probs).sum(axis=-1)


class Rule(Settings):
    """One method's part in a step. Its fields are its settings, and every hook is optional."""

    # Settings by variant, as in `less:frontier`. Those under "" are the defaults of the shared
    # settings, such as the temperature.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    def init(self, row: Row) -> Any:
        """The rule's state before the first step: any pytree of arrays."""
        return None

    def start(self, state: Any, row: Row) -> Any:
        """The state with which a block begins."""
        return state

    def propose(self, row: Row, prediction: Prediction) -> Prediction:
        """Changes which token each position would take, or which positions are candidates."""
        return prediction

    def commit(self, state: Any, row: Row, prediction: Prediction) -> tuple[Bool[Array, " W"], Any]:
        """The candidates that take their proposal, and the new state."""
        return jnp.zeros_like(row.masked), state

    @property
    def commits(self) -> bool:
        return type(self).commit is not Rule.commit


def pick(values: Float[Array, "W V"], tokens: Int[Array, " W"]) -> Float[Array, " W"]:
    """Each position's value of its own token."""
    return jnp.take_along_axis(values, tokens[:, None], axis=-1)[:, 0]


def ranking(score: Real[Array, " W"], among: Bool[Array, " W"]) -> Int[Array, " W"]:
    """The positions by falling score, with those not `among` last. Ties go to the left."""
    return jnp.lexsort((-score, ~among))


def best(
    score: Real[Array, " W"], among: Bool[Array, " W"], count: Int[ArrayLike, ""] = 1
) -> Bool[Array, " W"]:
    """The `count` positions of highest score."""
    chosen = jnp.arange(score.size) < count
    return among & jnp.zeros_like(among).at[ranking(score, among)].set(chosen)


def ready_or_quota(ready: Bool[Array, " W"], row: Row, prediction: Prediction) -> Bool[Array, " W"]:
    """The ready candidates. If there is none, or the steps run out, the surest quota instead."""
    ready &= prediction.candidates
    fallback = best(prediction.top_prob, prediction.candidates, row.quota)
    return jnp.where(ready.any() & ~row.last_step, ready, fallback)
