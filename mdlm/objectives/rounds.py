"""The rounds of progressive distillation. All about them follows from the training step."""

import copy
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int
from ml_collections import ConfigDict


class Rounds(NamedTuple):
    sampler_steps: tuple[int, ...]  # The student's, by round. Rounds beyond the last repeat it.
    length: int  # Training steps in a round.

    @classmethod
    def of(cls, config: ConfigDict) -> "Rounds | None":
        section = config.objective
        return cls(section.rounds, section.round_steps) if section.name == "progressive" else None

    def number(self, step: int) -> int:
        """Both count from 1."""
        return (step - 1) // self.length + 1

    def ends(self, step: int) -> bool:
        return step % self.length == 0

    def steps(self, step: int) -> int:
        return self.sampler_steps[: self.number(step)][-1]

    def traced_steps(self, step: Int[ArrayLike, ""]) -> Int[Array, ""]:
        index = (jnp.asarray(step) - 1) // self.length
        return jnp.array(self.sampler_steps).at[index].get(mode="clip")


def config_at(config: ConfigDict, step: int) -> ConfigDict:
    """With the step count that a student has learnt by then, as a setting of its own sampler."""
    if rounds := Rounds.of(config):
        config = copy.deepcopy(config)
        name = config.sampler.name
        config.sampler[name] = {**config.sampler.get(name, {}), "steps": rounds.steps(step)}
    return config
