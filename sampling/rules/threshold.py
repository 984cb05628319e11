"""Confidence thresholds (Fast-dLLM, arXiv 2505.22618)."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool

from ..rule import Prediction, Row, Rule, best, ranking
from ..settings import setting


class Threshold(Rule):
    """Commits every mask with confidence c >= threshold, and always the most confident one.

    With a `factor`, it instead commits the n most confident, for the largest n with (n + 1)(1 -
    c_(n)) <= factor, where c_(n) is the n-th highest confidence.
    """

    presets: ClassVar = {"factor": {"factor": 1.0}}
    block_span = 1

    threshold: float = setting(0.9, low=0, high=1)
    factor: float | None = setting(None, low=0)

    def commit(
        self, state: None, row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], None]:
        confidence, candidates = prediction.confidence, prediction.candidates
        if self.factor is None:
            count = (candidates & (confidence >= self.threshold)).sum()
        else:
            order, n = ranking(confidence, candidates), 1 + jnp.arange(confidence.size)
            fits = candidates[order] & ((n + 1) * (1 - confidence[order]) <= self.factor)
            count = jnp.where(fits, n, 0).max()
        return best(confidence, candidates, jnp.maximum(count, 1)), state
