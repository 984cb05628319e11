"""Prophet: commits all masks at once when the model is confident (Li et al., arXiv 2508.19982)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from mdlm.sampling import Prediction, Row, Rule, best, setting


class Prophet(Rule):
    """Commits a quota per step, until the mean gap between the top two logits reaches a bar.

    The bar is a threshold that falls as decoding proceeds. The paper takes the mean over the
    answer's region, and here it is over the block's masks.
    """

    block_span = 1  # It reads only the current block, so the others need no logits.

    early: float = setting(7.5, low=0)  # The bar in the first third of the steps.
    middle: float = setting(5.0, low=0)
    late: float = setting(2.5, low=0)

    def commit(
        self, state: None, row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], None]:
        top, _ = jax.lax.top_k(prediction.log_probs, 2)
        gap = jnp.mean(top[:, 0] - top[:, 1], where=prediction.candidates)
        progress = (row.block_step + 1) / row.block_steps
        bar = jnp.select([progress < 0.33, progress < 0.67], [self.early, self.middle], self.late)
        quota = best(prediction.confidence, prediction.candidates, row.quota)
        return jnp.where(gap >= bar, prediction.candidates, quota), state
