"""Entropy-bounded unmasking (after the EB-Sampler, arXiv 2505.24857)."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from ..rule import Prediction, Row, Rule, best, ranking
from ..settings import setting


def within_bound(prediction: Prediction, bound: Float[ArrayLike, ""]) -> Bool[Array, " W"]:
    entropy, candidates = prediction.entropy, prediction.candidates
    order = ranking(-entropy, candidates)
    rising = jnp.where(candidates, entropy, 0)[order]
    fits = candidates[order] & (jnp.cumsum(rising) - rising <= bound)
    return best(-entropy, candidates, fits.sum())


class Entropy(Rule):
    """Commits as many masks, lowest entropy H first, as satisfy sum(H) - max(H) <= bound."""

    block_span = 1

    bound: float = setting(0.1, low=0)

    def commit(
        self, state: None, row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], None]:
        return within_bound(prediction, self.bound), state
