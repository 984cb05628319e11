"""ReMDM: ancestral sampling with random remasking (arXiv 2503.00307)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..rule import Prediction, Row, Rule
from ..settings import setting

_ETA = {"cap": 0.008, "rescale": 0.015, "conf": 1.0, "loop": 0.02}  # Published, for 1,024 steps.
# The interval in which `loop` holds alpha, and its value.
_T_ON, _T_OFF, _ALPHA_ON = 0.55, 0.05, 0.9


class Remdm(Rule):
    """Runs all S steps, and on each remasks every written token with probability sigma.

    A mask is unmasked with probability (alpha_s - (1 - sigma) alpha_t) / (1 - alpha_t). With
    sigma_max = min(1, (1 - alpha_s) / alpha_t), the `remasking` schedules are:

    - `cap`: sigma = min(eta, sigma_max).
    - `rescale`: sigma = eta sigma_max.
    - `conf`: divides eta sigma_max among the written tokens by softmax(-psi). The state psi is the
      confidence with which each token was unmasked.
    - `loop`: holds alpha at 0.9 from t = 0.55 to 0.05, and remasks like `cap` only in that
      interval.
    """

    presets: ClassVar = {
        "": {"temperature": 1.0, "top_p": 0.9, "steps": 1024},
        **{name: {"remasking": name} for name in _ETA},
    }
    block_span = 1

    remasking: str = setting("cap", choices=_ETA)
    eta: float | None = setting(None, low=0, high=1)  # None is the schedule's published value.

    def init(self, row: Row) -> Float[Array, " W"]:
        return jnp.zeros(row.tokens.shape)

    def start(self, state: Float[Array, " W"], row: Row) -> Float[Array, " W"]:
        return self.init(row)

    def rates(
        self, psi: Float[Array, " W"], row: Row
    ) -> tuple[Float[Array, ""], Float[Array, " W"]]:
        """Returns the probabilities of unmasking a mask and of remasking each written token."""
        times = jnp.maximum(1 - (row.block_step + jnp.arange(2)) / row.block_steps, 0)
        knots = jnp.array([[0, _T_OFF, _T_ON, 1], [1, _ALPHA_ON, _ALPHA_ON, 0]])
        alpha_t, alpha_s = jnp.interp(times, *knots) if self.remasking == "loop" else 1 - times
        most = jnp.minimum(1, (1 - alpha_s) / jnp.maximum(alpha_t, 1e-9))
        eta = _ETA[self.remasking] if self.eta is None else self.eta
        sigma = jnp.minimum(eta, most) if self.remasking in ("cap", "loop") else eta * most
        if self.remasking == "loop":
            sigma *= (times[0] > _T_OFF) & (times[0] <= _T_ON)
        written = row.block & row.written
        if self.remasking == "conf":
            back, sigma = sigma * jax.nn.softmax(-psi, where=written), jnp.float32(0)
        else:
            back = sigma * written
        return (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t), back

    def commit(
        self, state: Float[Array, " W"], row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], Float[Array, " W"]]:
        chosen = prediction.candidates & (
            (row.uniform() < self.rates(state, row)[0]) | row.last_step
        )
        return chosen, jnp.where(chosen, prediction.confidence, state)

    def revise(
        self,
        state: Float[Array, " W"],
        row: Row,
        prediction: Prediction,
        committed: Bool[Array, " W"],
        answer: None,
    ) -> tuple[Int[Array, " W"], Float[Array, " W"]]:
        return row.remasking(row.uniform() < self.rates(state, row)[1]), state

    def settled(
        self, state: Float[Array, " W"], row: Row, changed: Bool[Array, ""]
    ) -> Bool[Array, ""]:
        return row.last_step
