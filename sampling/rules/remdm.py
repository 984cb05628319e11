"""ReMDM: ancestral sampling with random remasking (arXiv 2503.00307)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..rule import Prediction, Row, Rule
from ..settings import setting

_ETA = {"cap": 0.008, "rescale": 0.015, "conf": 1.0, "loop": 0.02}  # Published, for 1,024 steps.
_T_ON, _T_OFF, _ALPHA_ON = 0.55, 0.05, 0.9  # The hold of `loop`.


class Remdm(Rule):
    """A written token goes back with probability sigma, on each of all S steps.

    A mask is revealed with probability (alpha_s - (1 - sigma) alpha_t) / (1 - alpha_t). With
    sigma_max = min(1, (1 - alpha_s) / alpha_t), sigma is min(eta, sigma_max) for `cap`, and
    eta sigma_max for `rescale`. `conf` shares the latter among the written tokens by
    softmax(-psi), where psi, the state, is the confidence with which each was revealed. `loop`
    holds alpha at 0.9 from t = 0.55 to 0.05, and is `cap` only then.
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
        """The probability that a mask is revealed, and that each written token goes back."""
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
