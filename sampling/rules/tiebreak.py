"""Settles a choice between right answers by one convention, which a student can learn."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from ..rule import Prediction, Row, Rule
from ..settings import setting
from .threshold import Threshold


class Tiebreak(Rule):
    """When no mask is `sure`, makes one certain: the lowest `plausible` token id, at its leftmost.

    One pass draws its positions independently. So it can write one of several right answers only
    if the model always prefers the same, and a greedy teacher's choice is noise.
    """

    drafter: ClassVar = Threshold(threshold=0.97)
    block_span = 1

    sure: float = setting(0.97, low=0, high=1)
    plausible: float = setting(0.3, low=0, high=1)

    def propose(self, state: None, row: Row, prediction: Prediction) -> Prediction:
        candidates, (width, vocab) = prediction.candidates, prediction.log_probs.shape
        options = candidates[:, None] & (prediction.probs >= self.plausible)
        token, position = jnp.divmod(options.T.argmax(), width)
        stuck = options.any() & ~(candidates & (prediction.top_prob >= self.sure)).any()
        chosen = stuck & (jnp.arange(width) == position)
        certain = jnp.log(jax.nn.one_hot(token, vocab))[None]
        return prediction._replace(
            log_probs=jnp.where(chosen[:, None], certain, prediction.log_probs),
            proposal=jnp.where(chosen, token, prediction.proposal),
        )
