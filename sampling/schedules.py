"""Noise schedules, which give the mask rate 1 - alpha_t as time runs from 0 (clean) to 1."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

Curve = Callable[[Float[Array, "..."]], Float[Array, "..."]]


class Schedule(NamedTuple):
    mask_rate: Curve
    time: Curve | None  # The inverse of `mask_rate`, which only sampling needs.
    weight: Curve  # -alpha'_t / (1 - alpha_t), the weight of a mask in the likelihood bound.


SCHEDULES = {
    "linear": Schedule(mask_rate=lambda t: t, time=lambda rate: rate, weight=lambda t: 1 / t),
    "cosine": Schedule(
        mask_rate=lambda t: jnp.sin(jnp.pi / 2 * t),
        time=lambda rate: 2 / jnp.pi * jnp.arcsin(rate),
        weight=lambda t: jnp.pi / 2 / jnp.tan(jnp.pi / 2 * t),
    ),
}
