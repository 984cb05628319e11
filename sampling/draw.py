"""Token sampling: temperature, top-k and top-p."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .rule import Prediction, Row, Rule
from .settings import setting


class Draw(Rule):
    """Proposes a draw from softmax(z / temperature), or the argmax at temperature 0."""

    temperature: float = setting(0.0, low=0)
    top_k: int = setting(0, low=0)  # 0 keeps every token.
    top_p: float = setting(1.0, low=0, high=1)

    def propose(self, row: Row, prediction: Prediction) -> Prediction:
        def draw() -> Int[Array, " W"]:
            log_probs = prediction.log_probs
            logits = (log_probs - log_probs.max(axis=-1, keepdims=True)) / self.temperature
            truncates = (self.top_k > 0) | (self.top_p < 1)
            logits = jax.lax.cond(truncates, jax.vmap(self.truncate), lambda z: z, logits)
            # In the default mode the Gumbel noise ends near 16, and rarer tokens are never drawn.
            sample = jax.vmap(lambda key, z: jax.random.categorical(key, z, mode="high"))
            return jnp.where(row.filling, prediction.proposal, sample(row.keys(), logits))

        proposal = jax.lax.cond(self.temperature > 0, draw, lambda: prediction.proposal)
        return prediction._replace(proposal=proposal)

    def truncate(self, logits: Float[Array, " V"]) -> Float[Array, " V"]:
        """Top-k, then top-p of what is left. The token that crosses p is kept."""
        order, rank = jnp.argsort(-logits), jnp.arange(logits.size)
        keep = (self.top_k == 0) | (rank < self.top_k)
        probs = jax.nn.softmax(logits[order], where=keep)
        keep &= (jnp.cumsum(probs) - probs < self.top_p) | (self.top_p >= 1) | (rank == 0)
        return jnp.where(jnp.zeros_like(keep).at[order].set(keep), logits, -jnp.inf)
