"""Ancestral sampling (MDLM, arXiv 2406.07524)."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from ..rule import Prediction, Row, Rule
from ..schedules import SCHEDULES
from ..settings import setting


class Ancestral(Rule):
    """Unmasks each mask from time t to s with probability (alpha_s - alpha_t) / (1 - alpha_t).

    That probability does not depend on the model, so each position draws its step on the grid t = 1
    - k/S when the block starts. Steps that unmask nothing are skipped, and cost no pass.
    """

    presets: ClassVar = {"": {"temperature": 1.0}, "cosine": {"schedule": "cosine"}}
    block_span = 1

    schedule: str = setting("linear", choices=SCHEDULES)

    def init(self, row: Row) -> Int[Array, " W"]:
        return jnp.zeros_like(row.tokens)

    def start(self, state: Int[Array, " W"], row: Row) -> Int[Array, " W"]:
        inverse = SCHEDULES[self.schedule].time
        assert inverse is not None
        time = inverse(row.uniform())
        return jnp.minimum(((1 - time) * row.block_steps).astype(int), row.block_steps - 1)

    def commit(
        self, state: Int[Array, " W"], row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], Int[Array, " W"]]:
        now = jnp.where(prediction.candidates, state, row.block_steps).min()
        return prediction.candidates & ((state == now) | row.last_step), state
