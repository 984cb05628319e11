"""Training-free revision, for any masked model. The rule is our own."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from ..rule import Prediction, Row, Rule, Shown, best, pick
from ..settings import setting
from ..top import argmax
from .confidence import Confidence


class Revise(Rule):
    """Rechecks a filled block by masking every `groups`-th token in turn and predicting it again.

    With q the new prediction, a hidden token x qualifies if the argmax y differs from it, q(y) >=
    min_probability and q(y) >= min_ratio * q(x). The one with the largest ratio is replaced by y.
    The state counts the passes since the last change, and the block ends once every group has had a
    pass without one.
    """

    drafter: ClassVar = Confidence()
    repairs: ClassVar = True
    replaces: ClassVar = True
    block_span = 1

    groups: int = setting(8, low=1, high=10_000)
    min_probability: float = setting(0.5, low=0, high=1)
    min_ratio: float = setting(2.0, low=1)
    max_changes: int = setting(6, low=0, high=100)

    @property
    def extra_steps(self) -> Int[ArrayLike, ""]:
        return (self.max_changes + 1) * self.groups

    def init(self, row: Row) -> Int[Array, ""]:
        return jnp.int32(0)

    def start(self, state: Int[Array, ""], row: Row) -> Int[Array, ""]:
        return self.init(row)

    def group_count(self, row: Row) -> Int[Array, ""]:
        return jnp.clip(row.block.sum(), 1, self.groups)

    def hidden(self, row: Row) -> Bool[Array, " W"]:
        turn = (jnp.cumsum(row.block) - 1 - row.block_step) % self.group_count(row) == 0
        return row.block & turn & ~row.masked.any()

    def feed(self, state: Int[Array, ""], row: Row, shown: Shown) -> Shown:
        return shown._replace(tokens=jnp.where(self.hidden(row), row.mask_id, shown.tokens))

    def revise(
        self,
        state: Int[Array, ""],
        row: Row,
        prediction: Prediction,
        committed: Bool[Array, " W"],
        answer: None,
    ) -> tuple[Int[Array, " W"], Int[Array, ""]]:
        other = argmax(prediction.log_probs)
        gain = prediction.log_probs.max(axis=-1) - pick(prediction.log_probs, row.tokens)
        qualifies = self.hidden(row) & (other != row.tokens) & (row.changes < self.max_changes)
        qualifies &= (prediction.top_prob >= self.min_probability) & (
            gain >= jnp.log(self.min_ratio)
        )
        calm = jnp.where(row.quiet(qualifies.any()), state + 1, 0)
        return jnp.where(best(gain, qualifies), other, row.tokens), calm

    def settled(self, state: Int[Array, ""], row: Row, changed: Bool[Array, ""]) -> Bool[Array, ""]:
        return state >= self.group_count(row)
