"""The left-to-right loop of `ar`, `speculative` and `lookup`."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .calls import Canvas
from .constraint import Constraint
from .denoiser import NextTokenDenoiser
from .drafting import Drafting
from .draw import log_probabilities
from .record import DecodingRecord
from .requests import Requests
from .results import FinalTokens, Frame, Result
from .rows import Rows, run, take
from .rule import pick
from .sampler import Sampler
from .stops import Stops


class Causal(NamedTuple):
    """Autoregressive decoding, with optional speculative drafts.

    Each round begins with the lead, which is the last final token and is not in the cache yet.
    Sampling noise is keyed by position, so at any temperature drafts change how many tokens a round
    yields, but never which.
    """

    denoiser: NextTokenDenoiser
    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]

    @property
    def drafting(self) -> Drafting:
        return Drafting(self.denoiser, self.sampler, self.banned)

    @property
    def width(self) -> int:
        """The tokens in a pass: the lead and its drafts."""
        return 1 + self.drafting.length

    def begin(self, canvas: Canvas, requests: Requests) -> Rows:
        rows, logits = Rows.of(canvas, requests).prefilled(self.denoiser, self.width)
        start = rows.finished
        logits = jnp.where(start[:, None, None] > 0, logits, self.denoiser.first_logits[None, None])
        if isinstance(self.sampler.draw, Constraint):
            rows = rows._replace(match_state=jnp.ones_like(start))
        return self.verified(rows, start[:, None], logits, rows.tokens[:, :0])

    def advance(self, rows: Rows) -> Rows:
        assert rows.cache is not None
        cache, at = rows.cache, run(rows.finished - 1, self.width)
        query = rows.query(at)._replace(cache=cache)
        if self.width > 1:
            rows, drafts = self.drafting(rows)
            drafts = jnp.where(take(rows.editable, at[:, 1:], False), drafts, query.tokens[:, 1:])
            query = query._replace(tokens=query.tokens.at[:, 1:].set(drafts))
        logits, new = self.denoiser.encode(query, None)
        # Cache entries of rejected drafts are at or after the next lead, so they are never read.
        rows = rows.charged(query)._replace(cache=cache.write(new.after(logits)))
        return self.verified(rows, at + 1, logits, query.tokens[:, 1:])

    def verified(
        self,
        rows: Rows,
        at: Int[Array, "B n"],
        logits: Float[Array, "B n V"],
        drafts: Int[Array, "B _"],
    ) -> Rows:
        """Draws the tokens `at`, and keeps them up to the first that differs from its draft."""
        before = None if rows.match_state is None else self.match_states(rows, drafts)
        tokens, log_prob = self.draw(rows, at, logits, before)
        matches = jnp.cumprod(drafts == tokens[:, :-1], axis=1).sum(axis=1)
        if before is not None:
            after = self.match_states(rows, tokens)
            rows = rows._replace(match_state=take(after, matches[:, None] + 1, 0)[:, 0])
        record = DecodingRecord(jnp.zeros_like(at), log_prob)
        rows = rows.written(at, tokens, record, rows.finished + matches + 1, self.stops)
        return rows._replace(step=rows.step + 1)

    def match_states(self, rows: Rows, tokens: Int[Array, "B n"]) -> Int[Array, "B _"]:
        """Returns the constraint's state before each of the next `tokens`, and after the last."""

        def of_row(request: Requests, state: Int[Array, ""], tokens: Int[Array, " n"]) -> Array:
            constraint = cast(Constraint, self.sampler.overridden(request.settings).draw)
            last, earlier = jax.lax.scan(lambda q, x: (constraint.after(q, x), q), state, tokens)
            return jnp.append(earlier, last)

        assert rows.match_state is not None
        return jax.vmap(of_row)(rows.requests, rows.match_state, tokens)

    def draw(
        self,
        rows: Rows,
        at: Int[Array, "B n"],
        logits: Float[Array, "B n V"],
        match_states: Int[Array, "B n"] | None,
    ) -> tuple[Int[Array, "B n"], Float[Array, "B n"]]:
        """Returns the tokens `at`, sampled where editable, and the samples' log-probabilities."""

        def of_row(request: Requests, at: Array, logits: Array, states: Array | None) -> Any:
            draw = self.sampler.overridden(request.settings).draw
            kept = log_probs = log_probabilities(logits, self.banned)
            if states is not None:
                allowed = jax.vmap(cast(Constraint, draw).allowed)(states, at)
                kept = jnp.where(allowed, log_probs, -jnp.inf)
            drawn = draw.sample(request.keys_at(at), kept)
            return drawn, pick(log_probs, drawn)

        drawn, log_prob = jax.vmap(of_row)(rows.requests, at, logits, match_states)
        return jnp.where(take(rows.editable, at, False), drawn, take(rows.tokens, at, 0)), log_prob

    def finish(self, rows: Rows) -> Result:
        return rows.result(self.stops, self.sampler.calls)

    def finalized(self, before: Rows, after: Rows) -> FinalTokens:
        """Returns the tokens from the old lead up to the new, so that `begin`'s is included."""
        return after.finalized(run(before.finished - 1, self.width), after.finished - 1)

    def frames(self, rows: Rows) -> Iterator[Frame]:
        yield self._frame(rows)
        while not rows.counters.done.all():
            rows = jax.jit(Causal.advance)(self, rows)
            yield self._frame(rows)

    @jax.jit
    def _frame(self, rows: Rows) -> Frame:
        return rows.frame(self.stops, self.sampler.calls)
