"""The results of decoding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .record import DecodingRecord
from .requests import Requests
from .stops import Stops


class Counters(NamedTuple):
    passes: Int[Array, " B"]
    positions: Int[Array, " B"]
    capped: Bool[Array, " B"]
    done: Bool[Array, " B"]


class Decoded(NamedTuple):
    """The result of `decode`, for each row's window.

    Attributes:
        tokens: The token ids. Editable slots after a stop repeat the token that completed the stop.
        kept: Marks the output, which is the editable slots up to and including that token.
        stopped: Whether the row reached a stop token or string.
        capped: Whether the steps ran out. One extra pass then filled any remaining masks.
        passes: The number of forward passes.
        positions: The number of token positions computed for the row, not counting padding.
    """

    tokens: Int[Array, "B W"]
    kept: Bool[Array, "B W"]
    stopped: Bool[Array, " B"]
    capped: Bool[Array, " B"]
    passes: Int[Array, " B"]
    positions: Int[Array, " B"]

    @classmethod
    def of(
        cls,
        tokens: Int[Array, "B W"],
        editable: Bool[Array, "B W"],
        counters: Counters,
        stops: Stops,
        requests: Requests,
    ) -> "Decoded":
        """Builds the result, cut at the first stop, which no mask precedes in a finished row."""
        read = jax.vmap(lambda request, *row: stops.of_row(request).reached(*row))
        reached = read(requests, tokens, editable) & counters.done[:, None]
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
        """Returns the result with its cost multiplied by `calls`, the model calls per pass."""
        return self._replace(passes=calls * self.passes, positions=calls * self.positions)


class Result(NamedTuple):
    """What a loop returns."""

    decoded: Decoded
    record: DecodingRecord


class FinalTokens(NamedTuple):
    """Tokens for streaming. `fresh` marks those that the latest advance made final."""

    tokens: Int[Array, "B n"]
    fresh: Bool[Array, "B n"]


class Frame(NamedTuple):
    """A snapshot of the rows after one step."""

    decoded: Decoded  # Masks remain until the last frame.
    confidence: Float[Array, "B W"]  # Of each proposal, or NaN where the step made none.
    anchored: Bool[Array, "B W"]
