"""The round schedule of progressive distillation, computed from the training step alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int


class Rounds(NamedTuple):
    sampler_steps: tuple[int, ...]  # The student's steps in each round. The last value repeats.
    length: int  # Training steps in a round.

    def number(self, step: int) -> int:
        """Returns the round that contains `step`. Rounds and steps both count from 1."""
        return (step - 1) // self.length + 1

    def ends(self, step: int) -> bool:
        return step % self.length == 0

    def steps(self, step: int) -> int:
        return self.sampler_steps[: self.number(step)][-1]

    def traced_steps(self, step: Int[ArrayLike, ""]) -> Int[Array, ""]:
        index = (jnp.asarray(step) - 1) // self.length
        return jnp.array(self.sampler_steps).at[index].get(mode="clip")
