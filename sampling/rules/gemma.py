"""DiffusionGemma's sampler (google-deepmind/gemma, `gemma/diffusion`)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..draw import Draw, categorical
from ..rule import Prediction, Row
from ..settings import setting
from ..top import argmax
from .entropy import within_bound


class Gemma(Draw):
    """Starts from noise. Each step samples the positions within the entropy bound.

    The other positions are renoised. On step k of S, p is tempered throughout with
    temperature * (1 - cooling * k/S). A block ends early once the argmax equals the model's input
    and the mean entropy is at most `max_entropy`, which the state records. On a block's final step
    the other positions take their argmax, whereas the released code leaves them noisy.
    """

    presets: ClassVar = {"": {"temperature": 0.8}}
    noise: ClassVar = "uniform"
    unused: ClassVar = ("block_size",)  # Later blocks would have to stay noise.

    bound: float = setting(0.1, low=0)
    cooling: float = setting(0.5, low=0, high=1)
    max_entropy: float = setting(0.005, low=0)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"posterior"})

    def fill(self, row: Row) -> Int[Array, " W"]:
        return row.noise()

    def init(self, row: Row) -> Bool[Array, ""]:
        return jnp.bool(False)

    def cooled(self, row: Row) -> Float[Array, ""]:
        return self.temperature * (1 - self.cooling * row.block_step / row.block_steps)

    def converged(self, row: Row, prediction: Prediction) -> Bool[Array, ""]:
        same = (argmax(prediction.log_probs) == row.tokens).all(where=row.block)
        return same & (prediction.entropy.mean(where=row.block) <= self.max_entropy)

    def propose(self, state: Any, row: Row, prediction: Prediction) -> Prediction:
        log_probs = jax.nn.log_softmax(self.tempered(prediction.log_probs, self.cooled(row)))
        prediction = prediction._replace(log_probs=log_probs, candidates=row.block)
        final = row.last_step | self.converged(row, prediction)
        rest = jnp.where(final, argmax(log_probs), row.noise())
        accepted = within_bound(prediction, self.bound)
        return prediction._replace(
            proposal=jnp.where(accepted, categorical(row.keys(), log_probs), rest)
        )

    def commit(
        self, state: Bool[Array, ""], row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], Bool[Array, ""]]:
        return prediction.candidates, self.converged(row, prediction)

    def settled(
        self, state: Bool[Array, ""], row: Row, changed: Bool[Array, ""]
    ) -> Bool[Array, ""]:
        return state | row.last_step
