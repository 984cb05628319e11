"""Posterior sampling for uniform-state diffusion (UDLM, arXiv 2412.10193)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..draw import Draw, categorical
from ..rule import Prediction, Row


def noised(
    probs: Float[Array, "*W V"], alpha: Float[ArrayLike, "..."], allowed: Bool[Array, " V"]
) -> Float[Array, "*W V"]:
    """Returns `probs` after a token is kept with probability `alpha`, or else redrawn uniformly."""
    even = jnp.broadcast_to(allowed / allowed.sum(), probs.shape)
    return alpha * probs + (1 - alpha) * even


def without_own_token(
    log_probs: Float[Array, "*W V"],
    tokens: Int[Array, "*W"],
    alpha: Float[ArrayLike, "..."],
    allowed: Bool[Array, " V"],
) -> Float[Array, "*W V"]:
    """Divides a posterior by the evidence of each position's own token, which UDLM leaves out."""
    evidence = noised(jax.nn.one_hot(tokens, allowed.size), alpha, allowed)
    return jax.nn.log_softmax(log_probs - jnp.log(jnp.maximum(evidence, 1e-30)))


class Uniform(Draw):
    """Starts from noise, and resamples every token x on each of S steps, at alpha = k/S.

    With r = alpha_t / alpha_s and p the tempered prediction, the sampling weights are
    w(v) = (r [v = x] + (1 - r) / V) (alpha_s p(v) + (1 - alpha_s) / V).
    """

    presets: ClassVar = {"": {"temperature": 1.0}}
    noise: ClassVar = "uniform"
    unused: ClassVar = ("block_size",)  # Later blocks would have to stay noise.

    def fill(self, row: Row) -> Int[Array, " W"]:
        return row.noise()

    def weights(self, row: Row, log_probs: Float[Array, "W V"]) -> Float[Array, "W V"]:
        alpha_t, alpha_s = (row.block_step + jnp.arange(2)) / row.block_steps
        allowed = ~row.banned
        if "posterior" in row.abilities:
            log_probs = without_own_token(log_probs, row.tokens, alpha_t, allowed)
        probs = jax.nn.softmax(self.tempered(log_probs, self.temperature))
        own = jax.nn.one_hot(row.tokens, allowed.size)
        return noised(own, alpha_t / alpha_s, allowed) * noised(probs, alpha_s, allowed)

    def propose(self, state: None, row: Row, prediction: Prediction) -> Prediction:
        drawn = categorical(row.keys(), jnp.log(self.weights(row, prediction.log_probs)))
        return prediction._replace(proposal=drawn, candidates=row.block)

    def commit(
        self, state: None, row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], None]:
        return prediction.candidates, state

    def settled(self, state: None, row: Row, changed: Bool[Array, ""]) -> Bool[Array, ""]:
        return row.last_step
