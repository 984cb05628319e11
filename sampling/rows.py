"""The state of the left-to-right loops: whole rows and their cache."""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from .cache import Cache
from .calls import Canvas
from .denoiser import BlockDenoiser, Denoiser, Query
from .record import DecodingRecord
from .requests import Requests
from .results import Counters, Decoded, FinalTokens, Frame, Result
from .step import RowContext
from .stops import Stops

_CHUNKED_FROM = 256


class Rows(NamedTuple):
    """A batch of rows with their padding moved to the end, so that slot p holds position p."""

    tokens: Int[Array, "B L"]
    editable: Bool[Array, "B L"]
    length: Int[Array, " B"]
    finished: Int[Array, " B"]  # The positions before this one are final.
    unfinished: Int[Array, " B"]  # The number of editable positions that are not final.
    canvas: Canvas  # The original input.
    requests: Requests
    cache: Cache | None
    stop_state: Int[Array, " B"]
    allotted: Int[Array, " B"]  # The steps allotted to the blocks so far.
    counters: Counters
    step: Int[Array, " B"]  # The decoding steps so far.
    record: DecodingRecord
    match_state: Int[Array, " B"] | None = None  # Of a constraint, after the final tokens.

    @classmethod
    def of(cls, canvas: Canvas, requests: Requests) -> "Rows":
        """Builds the initial state, in which everything before the window is final."""
        context = canvas.tokens.shape[1] - canvas.editable.shape[1]
        order = jnp.argsort(~canvas.present, axis=1)
        editable = jnp.pad(canvas.editable, [(0, 0), (context, 0)])
        zeros, idle = jnp.zeros(len(editable), jnp.int32), ~editable.any(axis=1)
        return cls(
            tokens=take(canvas.tokens, order, 0),
            editable=take(editable, order, False),
            length=canvas.present.sum(axis=1),
            finished=canvas.present[:, :context].sum(axis=1),
            unfinished=editable.sum(axis=1),
            canvas=canvas,
            requests=requests,
            cache=None,
            stop_state=zeros,
            allotted=zeros,
            counters=Counters(zeros, zeros, capped=jnp.zeros_like(idle), done=idle),
            step=zeros,
            record=DecodingRecord.empty(editable.shape),
        )

    def query(self, positions: Int[Array, "B n"]) -> Query:
        return Query(take(self.tokens, positions, 0), positions, positions < self.length[:, None])

    def before(self, end: Int[Array, " B"], slots: int) -> Query:
        """Returns a query of the first `slots` positions, with only those before `end` present."""
        query = self.query(run(jnp.zeros_like(end), slots))
        return query._replace(present=query.present & (query.positions < end[:, None]))

    def prefilled(self, denoiser: Denoiser, width: int = 1) -> tuple["Rows", Float[Array, "B 1 V"]]:
        """Caches the final positions. Returns the rows and the logits of the last such position.

        A long context is read in chunks, which skips its padding and bounds the scratch memory.
        `width` is the number of tokens in a later pass, if that is more than a block.
        """
        size, denoiser = self.tokens.shape[1], cast(BlockDenoiser, denoiser)
        context, block = max(size - self.canvas.editable.shape[1], 1), denoiser.block_size
        # The cache has spare slots, since a rejected draft also overwrites the oldest ones.
        slots = min(denoiser.window + max(block, width), size)
        last = jnp.maximum(self.finished - 1, 0)
        charged = self.charged(whole := self.before(self.finished, context))
        chunk = -(-max(32, context // 8) // block) * block
        if context < _CHUNKED_FROM or chunk > slots:
            logits, cache = denoiser.encode(whole, last[:, None])
            return charged._replace(cache=cache.ring(slots)), logits

        def encode(start: Any, cache: Cache | None) -> tuple[Float[Array, "B 1 V"], Cache]:
            query = self.query(run(jnp.full_like(last, start), chunk))
            query = query._replace(present=query.positions < self.finished[:, None], cache=cache)
            return denoiser.encode(query, jnp.clip(last - start, 0, chunk - 1)[:, None])

        def add(number: Any, carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
            (logits, new), reached = encode(number * chunk, carry[1]), last >= number * chunk
            cache = carry[1].write(new.after(logits))
            return jnp.where(reached[:, None, None], logits, carry[0]), cache

        shapes = jax.eval_shape(lambda: encode(0, None))
        logits, cache = jax.tree.map(jnp.zeros_like, shapes)
        empty = logits, cache.empty(slots)
        logits, cache = jax.lax.fori_loop(0, last.max() // chunk + 1, add, empty)
        return charged._replace(cache=cache), logits

    def around(
        self, places: Int[Array, "B n"], givens: Int[Array, "B C"], steps: Int[Array, " B"]
    ) -> RowContext:
        """Returns the context of a window at the positions `places`."""
        inside = jnp.arange(self.tokens.shape[1])[None] < self.length[:, None]
        whole = jnp.where(inside, self.tokens, -1)
        return RowContext(givens, self.stop_state, steps, places, whole)

    def charged(self, query: Query) -> "Rows":
        """Adds the cost of a pass over `query` to the counters of the unfinished rows in it."""
        size = query.present.sum(axis=1) * ~self.counters.done
        return self.counting(passes=jnp.minimum(size, 1), positions=size)

    def counting(self, passes: Int[Array, " B"], positions: Int[Array, " B"]) -> "Rows":
        counters = self.counters
        counters = counters._replace(
            passes=counters.passes + passes, positions=counters.positions + positions
        )
        return self._replace(counters=counters)

    def written(
        self,
        at: Int[Array, "B n"],
        tokens: Int[Array, "B n"],
        record: DecodingRecord,
        end: Int[Array, " B"],
        stops: Stops,
    ) -> "Rows":
        """Writes `tokens` at the editable positions of `at`, and makes all before `end` final.

        `record` describes those positions, with its steps counted from `self.step`.
        """
        return self.noted(at, tokens, record, at < end[:, None]).closed(at, end, stops)

    def noted(
        self,
        at: Int[Array, "B n"],
        tokens: Int[Array, "B n"],
        record: DecodingRecord,
        chosen: Bool[Array, "B n"],
    ) -> "Rows":
        """Writes the `chosen` tokens, without making them final."""
        new = take(self.editable, at, False) & chosen & ~self.counters.done[:, None]
        slots = jnp.arange(len(at))[:, None], jnp.where(new, at, self.tokens.shape[1])
        step = jnp.where(record.step < 0, -1, record.step + self.step[:, None])
        tokens, record = jax.tree.map(
            lambda old, values: old.at[slots].set(values, mode="drop"),
            (self.tokens, self.record),
            (tokens, record._replace(step=step)),
        )
        return self._replace(tokens=tokens, record=record)

    def closed(self, at: Int[Array, "B n"], end: Int[Array, " B"], stops: Stops) -> "Rows":
        """Makes the positions before `end` final. `at` includes all those that were not."""
        done = self.counters.done
        new = take(self.editable, at, False) & (at >= self.finished[:, None]) & (at < end[:, None])
        new &= ~done[:, None]

        def read(request: Requests, *row: Array) -> tuple[Int[Array, ""], Bool[Array, ""]]:
            own = stops.of_row(request)
            return (state := own.states(*row)[-1]), state == own.stopped

        tokens = take(self.tokens, at, 0)
        stop_state, stopped = jax.vmap(read)(self.requests, tokens, new, self.stop_state)
        unfinished = self.unfinished - new.sum(axis=1)
        return self._replace(
            finished=jnp.where(done, self.finished, end),
            unfinished=unfinished,
            stop_state=stop_state,
            counters=self.counters._replace(done=done | stopped | (unfinished == 0)),
        )

    def finalized(self, at: Int[Array, "B n"], end: Int[Array, " B"]) -> FinalTokens:
        return FinalTokens(
            take(self.tokens, at, 0), take(self.editable, at, False) & (at < end[:, None])
        )

    @property
    def window(self) -> Int[Array, "B W"]:
        """The position in each slot of the canvas's window."""
        tokens, present, editable = self.canvas
        return Query.of(tokens, present).positions[:, -editable.shape[1] :]

    def result(self, stops: Stops, calls: int) -> Result:
        given, _, editable = self.canvas
        tokens = take(self.tokens, self.window, 0)
        tokens = jnp.where(editable, tokens, given[:, -editable.shape[1] :])
        decoded = Decoded.of(tokens, editable, self.counters, stops, self.requests)
        window = jnp.arange(len(tokens))[:, None], self.window
        return Result(decoded.costing(calls), jax.tree.map(lambda x: x[window], self.record))

    def frame(self, stops: Stops, calls: int) -> Frame:
        decoded = self.result(stops, calls).decoded
        return Frame(decoded, jnp.full(self.final.shape, jnp.nan), self.final)

    @property
    def final(self) -> Bool[Array, "B W"]:
        return self.window < self.finished[:, None]


def run(start: Int[Array, " B"], count: int) -> Int[Array, "B n"]:
    """Returns `count` consecutive positions from each row's `start`."""
    return start[:, None] + jnp.arange(count)[None]


def take(x: Shaped[Array, "B L"], at: Int[Array, "B n"], outside: Any) -> Shaped[Array, "B n"]:
    at = jnp.where(at < 0, x.shape[1], at)
    return jnp.take_along_axis(x, at, axis=1, mode="fill", fill_value=outside)
