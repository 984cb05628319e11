"""Reflective masking, in which the model predicts which tokens to remask (arXiv 2606.16700)."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from ..rule import Prediction, Row, Rule, best, pick
from ..settings import setting
from ..top import argmax


class Reveal(Rule):
    """Commits the `reveals` most confident masks, skipping those whose raw argmax is the mask.

    `reveals=0` commits one when generating (as the released code does), and all when repairing a
    draft (as the paper does).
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
    """Remasks a written token x if p(mask) > p(x), in the current block and all before it.

    As our own addition, a step that would end the block remasks the tokens with
    p(mask) > last_odds * p(x). The reason is that conflicting tokens share the blame, so it can
    happen that none of them reaches even odds.
    """

    drafter: ClassVar = Reveal()
    repairs: ClassVar = True

    last_odds: float = setting(1.0, low=0, high=1)  # 1 gives exactly the paper's rule.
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
