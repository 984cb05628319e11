"""A record of how rows were written, for results and for training that learns from decoding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class DecodingRecord(NamedTuple):
    """The step on which each position was last written, and what that step predicted.

    Only training keeps whole predictions. One is stored as the model's hidden state, which is far
    smaller than its distribution, unless a rule alters that distribution.
    """

    step: Int[Array, "*B W"]  # -1 if the position was never written.
    log_prob: Float[Array, "*B W"]  # Of the token that was written, or NaN.
    hidden: Float[Array, "B W _"] | None = None
    log_probs: Float[Array, "B W V"] | None = None

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "DecodingRecord":
        return cls(jnp.full(shape, -1, jnp.int32), jnp.full(shape, jnp.nan, jnp.float32))

    def emptied(self, width: int) -> "DecodingRecord":
        """Returns an empty record with the same fields, for a window of `width` slots."""
        zeros = jax.tree.map(lambda x: jnp.zeros((len(x), width, *x.shape[2:]), x.dtype), self)
        return DecodingRecord(*self.empty(zeros.step.shape)[:2], *zeros[2:])

    def noting(self, written: Bool[Array, "*B W"], now: "DecodingRecord") -> "DecodingRecord":
        """Returns the record with the values of `now` at the `written` positions."""

        def choose(old: Array | None, new: Array | None) -> Array | None:
            if old is None or new is None:
                return None
            return jnp.where(jnp.expand_dims(written, range(written.ndim, old.ndim)), new, old)

        return DecodingRecord._make(map(choose, self, now))
