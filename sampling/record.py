"""A record of how rows were written, for training that learns from decoding."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Record(NamedTuple):
    step: Int[Array, "B W"]  # On which each position last took a token. -1 if it never did.
    log_probs: Float[Array, "B W V"]  # What that step predicted there.

    @classmethod
    def empty(cls, shape: tuple[int, ...], vocab_size: int) -> "Record":
        return cls(jnp.full(shape, -1), jnp.zeros((*shape, vocab_size)))

    def noting(
        self, written: Bool[Array, "B W"], step: Int[Array, " B"], log_probs: Float[Array, "B W V"]
    ) -> "Record":
        return Record(
            jnp.where(written, step[:, None], self.step),
            jnp.where(written[..., None], log_probs, self.log_probs),
        )

    def followed_by(self, block: "Record", at: Int[Array, "B n"]) -> "Record":
        """With the record of the positions `at`, whose steps come after all of ours."""
        slots = jnp.arange(len(at))[:, None], jnp.where(block.step >= 0, at, self.step.shape[1])
        step = block.step + self.step.max(axis=1, keepdims=True) + 1
        return Record(
            self.step.at[slots].set(step, mode="drop"),
            self.log_probs.at[slots].set(block.log_probs, mode="drop"),
        )
