"""Token sampling: temperature, top-k and top-p."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from .chunks import map_positions
from .rule import Prediction, Row, Rule
from .settings import setting
from .top import argmax, lazy_where, leading


def log_probabilities(
    logits: Float[Array, "W V"], banned: Bool[Array, " V"]
) -> Float[Array, "W V"]:
    # Make the logits finite, so that even a broken model cannot rank a banned token first.
    finite = jnp.nan_to_num(logits.astype(jnp.float32), nan=-1e30, neginf=-1e30, posinf=1e30)
    return jax.nn.log_softmax(jnp.where(banned[None], -jnp.inf, finite))


def categorical(keys: Key[Array, " W"], logits: Float[Array, "W V"]) -> Int[Array, " W"]:
    # In the default mode, Gumbel noise is capped near 16, so rarer tokens would never be drawn.
    return jax.vmap(lambda key, z: jax.random.categorical(key, z, mode="high"))(keys, logits)


class Draw(Rule):
    """Proposes a draw from softmax(z / temperature), or the argmax at temperature 0."""

    noise: ClassVar[str | None] = None
    alters_probabilities: ClassVar = False
    block_span = 1

    temperature: float = setting(0.0, low=0)
    top_k: int = setting(0, low=0)  # 0 keeps every token.
    top_p: float = setting(1.0, low=0, high=1)

    def propose(self, state: Any, row: Row, prediction: Prediction) -> Prediction:
        drawn = self.sample(row.keys(), prediction.log_probs, prediction.proposal)
        return prediction._replace(proposal=jnp.where(row.filling, prediction.proposal, drawn))

    def sample(
        self,
        keys: Key[Array, " W"],
        log_probs: Float[Array, "W V"],
        greedy: Int[Array, " W"] | None = None,
    ) -> Int[Array, " W"]:
        """Samples a token per position. Pass the argmax as `greedy` if it is already known."""

        def draw(keys: Key[Array, " n"], log_probs: Float[Array, "n V"]) -> Int[Array, " n"]:
            return categorical(keys, self.tempered(log_probs, self.temperature))

        # XLA reserves a branch's memory even if it never runs, so sampling works in chunks.
        return lazy_where(
            self.temperature > 0,
            lambda: map_positions(draw, keys, log_probs),
            lambda: argmax(log_probs) if greedy is None else greedy,
        )

    def tempered(
        self, log_probs: Float[Array, "W V"], temperature: Float[ArrayLike, ""]
    ) -> Float[Array, "W V"]:
        """Returns the logits after temperature, top-k and top-p."""
        return self.truncated(self.scaled(log_probs, temperature))

    @staticmethod
    def scaled(
        log_probs: Float[Array, "W V"], temperature: Float[ArrayLike, ""]
    ) -> Float[Array, "W V"]:
        return (log_probs - log_probs.max(axis=-1, keepdims=True)) / jnp.maximum(temperature, 1e-30)

    def truncated(self, logits: Float[Array, "W V"]) -> Float[Array, "W V"]:
        """Applies top-k, and then top-p to what is left. The token that crosses p is kept."""

        def by_count(z: Float[Array, " V"]) -> Float[Array, " V"]:
            return jnp.where(leading(z, jnp.ones_like(z), self.top_k), z, -jnp.inf)

        def by_mass(z: Float[Array, " V"]) -> Float[Array, " V"]:
            return jnp.where(leading(z, jax.nn.softmax(z), self.top_p), z, -jnp.inf)

        counted = lazy_where(self.top_k > 0, lambda: jax.vmap(by_count)(logits), lambda: logits)
        return lazy_where(self.top_p < 1, lambda: jax.vmap(by_mass)(counted), lambda: counted)
