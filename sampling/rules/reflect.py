"""Reflective masking: the model itself says which tokens to take back (arXiv 2606.16700)."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from ..rule import Prediction, Row, Rule, best, pick
from ..settings import setting
from ..top import argmax


class Reveal(Rule):
    """Commits the `reveals` surest masks, passing over those whose raw argmax is the mask.

    0 is one in a generation (the released code), and all in a repair (the paper).
    """

    reveals: int = setting(0, low=0)

    def commit(
        self, state: None, row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], None]:
        candidates = prediction.candidates
        willing = candidates & (argmax(prediction.logits) != row.mask_id)
        among = jnp.where(willing.any(), willing, candidates)
        surest = best(prediction.confidence, among, jnp.maximum(self.reveals, 1))
        return jnp.where(
            row.last_step | (row.drafted & (self.reveals == 0)), candidates, surest
        ), state


class Reflect(Rule):
    """A written token x goes back if p(mask) > p(x), in the current block and all before it.

    Ours: a step that would end the block takes back those with p(mask) > last_odds * p(x). Tokens
    that clash share the blame, so that none of them may reach even odds.
    """

    drafter: ClassVar = Reveal()
    repairs: ClassVar = True

    last_odds: float = setting(1.0, low=0, high=1)  # 1 is the paper's rule alone.
    max_reflections: int = setting(6, low=0, high=1000)  # Counts a position's changes by any rule.

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"reflect"})

    @property
    def extra_steps(self) -> Int[ArrayLike, ""]:
        return 2 * self.max_reflections + 1

    def revise(
        self,
        state: None,
        row: Row,
        prediction: Prediction,
        committed: Bool[Array, " W"],
        answer: None,
    ) -> tuple[Int[Array, " W"], None]:
        odds = jnp.exp(prediction.logits[:, row.mask_id] - pick(prediction.logits, row.tokens))
        movable = row.written & (row.changes < self.max_reflections)
        bar = jnp.where(row.quiet((movable & (odds > 1)).any()), self.last_odds, 1)
        return row.remasking(movable & (odds > bar)), state

    def settled(self, state: None, row: Row, changed: Bool[Array, ""]) -> Bool[Array, ""]:
        return row.quiet(changed)
