"""KLASS: commits tokens whose distribution is stable across steps (arXiv 2511.05664)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..rule import Prediction, Row, Rule, ready_or_quota
from ..settings import setting


class KlassState(NamedTuple):
    probs: Float[Array, "W V"]  # From the previous pass.
    calm: Int[Array, " W"]  # The consecutive passes with the KL below `max_kl`.


def kl_divergence(p: Float[Array, "W V"], q: Float[Array, "W V"]) -> Float[Array, " W"]:
    return (p * (jnp.log(p + 1e-12) - jnp.log(q + 1e-12))).sum(axis=-1)


class Klass(Rule):
    """Commits the masks that are confident and stable, or else the most confident quota.

    A mask is ready if max p > threshold, and KL(p_now || p_before) < max_kl on `patience`
    consecutive passes. The history carries over between blocks, but nothing is ready on a block's
    first `patience` - 1 steps.
    """

    block_span = 2  # The next block is tracked too, so that it begins with a history.

    threshold: float = setting(0.9, low=0, high=1)
    max_kl: float = setting(0.01, low=0)
    patience: int = setting(2, low=1)

    def init(self, row: Row) -> KlassState:
        return KlassState(
            jnp.zeros((row.tokens.size, row.is_stop.size)), jnp.zeros_like(row.tokens)
        )

    def commit(
        self, state: KlassState, row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], KlassState]:
        probs = prediction.probs
        still = (row.step > 0) & ~row.changed & (kl_divergence(probs, state.probs) < self.max_kl)
        calm = jnp.where(still, state.calm + 1, 0)
        ready = (prediction.top_prob > self.threshold) & (calm >= self.patience)
        ready &= row.block_step >= self.patience - 1
        return ready_or_quota(ready, row, prediction), KlassState(probs, calm)
