"""Breaks ties between valid answers by a fixed convention, which a distilled student can learn."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from ..rule import Prediction, Row, Rule
from ..settings import setting
from .threshold import Threshold


class Tiebreak(Rule):
    """Forces one token when no mask has a top probability of at least `sure`.

    It takes the lowest token id whose probability reaches `plausible` at any mask, and makes it
    certain at the leftmost such mask. A pass samples its positions independently, so it can write
    one of several valid answers only if the model always prefers the same one. A greedy teacher's
    choice among them is arbitrary, so it teaches no such preference.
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
