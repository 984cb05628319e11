"""Unmasks a fixed quota per step (LLaDA, arXiv 2502.09992; Dream, arXiv 2508.15487)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..rule import Prediction, Row, Rule, best
from ..settings import setting
from ..top import top_k


class Confidence(Rule):
    """Commits a quota of the highest-scoring masks on each step: one, unless `steps` is set.

    The `even` quota is LLaDA's. The `dream` quota is floor(m (1 - s/t)) of the m masks left, on a
    time grid from t = 1 to 0.001, and the state is the index on that grid. With an
    `order_temperature`, positions are drawn without replacement from softmax(score /
    order_temperature).

    LLaDA computes scores from the model's own distribution. With `rank_tempered` they are computed
    as in Dream, after temperature, top-k and top-p.
    """

    presets: ClassVar = {
        "margin": {"order": "margin"},
        "entropy": {"order": "entropy"},
        "random": {"order": "random"},
        "dream": {"order": "entropy", "quota": "dream", "temperature": 0.2, "top_p": 0.95},
    }
    block_span = 1

    order: str = setting("confidence", choices=["confidence", "margin", "entropy", "random"])
    order_temperature: float = setting(0.0, low=0)
    quota: str = setting("even", choices=["even", "dream"])
    rank_tempered: bool = setting(False, static=True)

    def init(self, row: Row) -> Int[Array, ""]:
        return jnp.int32(0)

    def start(self, state: Int[Array, ""], row: Row) -> Int[Array, ""]:
        return self.init(row)

    def commit(
        self, state: Int[Array, ""], row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], Int[Array, ""]]:
        count, state = (row.quota, state) if self.quota == "even" else _dream_quota(state, row)
        noise = jax.vmap(jax.random.gumbel)(row.keys())
        if self.rank_tempered:
            # Greedy decoding truncates the distribution, but does not scale it.
            temperature = jnp.where(row.draw.temperature > 0, row.draw.temperature, 1)
            logits = row.draw.tempered(prediction.log_probs, temperature)
            prediction = prediction._replace(log_probs=jax.nn.log_softmax(logits))
        score = noise if self.order == "random" else self.score(prediction)
        return best(score + self.order_temperature * noise, prediction.candidates, count), state

    def score(self, prediction: Prediction) -> Float[Array, " W"]:
        if self.order == "margin":
            top, _ = top_k(prediction.probs, 2)
            return top[:, 0] - top[:, 1]
        return -prediction.entropy if self.order == "entropy" else prediction.confidence


def _dream_quota(k: Int[Array, ""], row: Row) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Returns the next nonzero quota and the index after it. Here 1 - s/t = 1 / (S/0.999 - k)."""
    masks, span = row.masked.sum(), row.block_steps / 0.999
    k = jnp.maximum(k, jnp.ceil(span - masks).astype(int))
    quota = jnp.maximum((masks / (span - k)).astype(int), 1)
    return jnp.where(k >= row.block_steps - 1, masks, quota), k + 1
