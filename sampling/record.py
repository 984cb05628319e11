"""A record of how rows were written, for training that learns from decoding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class DecodingRecord(NamedTuple):
    """The step on which each position was last written, and what that step predicted.

    A prediction is stored as the model's hidden state, which is far smaller than its distribution,
    unless a rule alters that distribution.
    """

    step: Int[Array, "B W"]  # -1 if the position was never written.
    hidden: Float[Array, "B W _"] | None = None
    log_probs: Float[Array, "B W V"] | None = None

    def emptied(self, width: int) -> "DecodingRecord":
        """Returns an empty record with the same fields, for a window of `width` slots."""
        empty = jax.tree.map(lambda x: jnp.zeros((len(x), width, *x.shape[2:]), x.dtype), self)
        return empty._replace(step=empty.step - 1)

    def noting(self, written: Bool[Array, "B W"], now: "DecodingRecord") -> "DecodingRecord":
        """Returns the record with the values of `now` at the `written` positions."""

        def choose(old: Array | None, new: Array | None) -> Array | None:
            if old is None or new is None:
                return None
            return jnp.where(jnp.expand_dims(written, range(2, old.ndim)), new, old)

        return DecodingRecord._make(map(choose, self, now))

    def followed_by(self, block: "DecodingRecord", at: Int[Array, "B n"]) -> "DecodingRecord":
        """Adds the record of a block at the positions `at`, numbering its steps after ours."""
        slots = jnp.arange(len(at))[:, None], jnp.where(block.step >= 0, at, self.step.shape[1])
        block = block._replace(step=block.step + self.step.max(axis=1, keepdims=True) + 1)
        return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), self, block)
