"""WINO: drafts tokens with a low threshold, and verifies them strictly (arXiv 2507.18578)."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from ..rule import Prediction, Probe, Row, Rule, best, pick
from ..settings import setting


class WideDraft(Rule):
    """Commits masks with confidence > threshold: from 1 to clip(floor(0.7 m), 5, 20) of m masks."""

    block_span = 1

    threshold: float = setting(0.6, low=0, high=1)

    def commit(
        self, state: None, row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], None]:
        confidence, candidates = prediction.confidence, prediction.candidates
        limit = jnp.clip(7 * row.masked.sum() // 10, 5, 20)
        count = jnp.clip((candidates & (confidence > self.threshold)).sum(), 1, limit)
        return best(confidence, candidates, count), state


class Wino(Rule):
    """Verifies the block's written tokens, and remasks those that fail.

    A shadow slot (an extra mask at a token's position, which sees all but that token) gives the
    token's probability q. On a step that commits more than one token, those with q <
    verify_threshold are remasked, lowest q first, and fewer of them than the previous step
    committed. That count is the state. The tokens of the last step are not verified.
    """

    drafter: ClassVar = WideDraft()
    block_span = 1

    verify_threshold: float = setting(0.9, low=0, high=1)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"shadows"})

    @property
    def extra_steps(self) -> Int[ArrayLike, ""]:
        return 1

    def init(self, row: Row) -> Int[Array, ""]:
        return jnp.int32(30)

    def start(self, state: Int[Array, ""], row: Row) -> Int[Array, ""]:
        return self.init(row)

    def query(self, state: Int[Array, ""], row: Row) -> Probe:
        return Probe(at=row.block, hidden=jnp.zeros_like(row.block))

    def revise(
        self,
        state: Int[Array, ""],
        row: Row,
        prediction: Prediction,
        committed: Bool[Array, " W"],
        answer: Prediction | None,
    ) -> tuple[Int[Array, " W"], Int[Array, ""]]:
        assert answer is not None
        q, drafts = jnp.exp(pick(answer.log_probs, row.tokens)), committed.sum()
        failed = row.block & row.written & (q < self.verify_threshold) & (drafts > 1)
        return row.remasking(best(-q, failed, state - 1)), drafts
