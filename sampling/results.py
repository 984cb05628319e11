"""What decoding gives back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .stops import Stops


class Counters(NamedTuple):
    passes: Int[Array, " B"]
    positions: Int[Array, " B"]
    capped: Bool[Array, " B"]
    done: Bool[Array, " B"]


class Decoded(NamedTuple):
    tokens: Int[Array, "B W"]  # Editable slots after a stop repeat the token that completed it.
    kept: Bool[Array, "B W"]  # The editable slots up to and including that token.
    stopped: Bool[Array, " B"]
    capped: Bool[Array, " B"]  # The steps ran out. One extra pass filled any masks left.
    passes: Int[Array, " B"]
    positions: Int[Array, " B"]  # Token positions computed for the row, padding aside.

    @classmethod
    def of(
        cls,
        tokens: Int[Array, "B W"],
        editable: Bool[Array, "B W"],
        counters: Counters,
        stops: Stops,
    ) -> "Decoded":
        """In a row that is done, no mask lies before the first stop."""
        reached = jax.vmap(stops.reached)(tokens, editable) & counters.done[:, None]
        after = editable & (jnp.cumsum(reached, axis=1) > 1)
        last = jnp.take_along_axis(tokens, reached.argmax(axis=1, keepdims=True), axis=1)
        return cls(
            tokens=jnp.where(after, last, tokens),
            kept=editable & ~after,
            stopped=reached[:, -1],
            capped=counters.capped,
            passes=counters.passes,
            positions=counters.positions,
        )

    def costing(self, calls: int) -> "Decoded":
        """If each pass was that many calls."""
        return self._replace(passes=calls * self.passes, positions=calls * self.positions)


class FinalTokens(NamedTuple):
    """The tokens that one advance made final are those that are `fresh`."""

    tokens: Int[Array, "B n"]
    fresh: Bool[Array, "B n"]


class Frame(NamedTuple):
    """The rows after one step."""

    decoded: Decoded  # Masks remain until the last frame.
    confidence: Float[Array, "B W"]  # Of the step's proposals; NaN where it made none.
    anchored: Bool[Array, "B W"]
