"""The loop of `wedlm`, which denoises a sliding window under causal attention."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .calls import Canvas
from .denoiser import NextTokenDenoiser
from .draw import log_probabilities
from .record import DecodingRecord
from .requests import Requests
from .results import FinalTokens, Frame, Result
from .rows import Rows, run, take
from .rule import pick
from .rules.wedlm import Wedlm
from .sampler import Sampler
from .stops import Stops


class Streaming(NamedTuple):
    """The window starts at the first position that is not cached, and its masks attend last.

    The tokens before its first mask therefore see just what a causal pass would show them, so the
    pass that predicts the masks also yields their exact keys and values.
    """

    denoiser: NextTokenDenoiser
    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]

    @property
    def width(self) -> int:
        return cast(Wedlm, self.sampler.committer).window

    def begin(self, canvas: Canvas, requests: Requests) -> Rows:
        return Rows.of(canvas, requests).prefilled(self.denoiser, self.width)[0]

    def advance(self, rows: Rows) -> Rows:
        assert rows.cache is not None
        cache, start = rows.cache, rows.cache.positions.max(axis=1) + 1
        query = rows.query(at := run(start, self.width))
        masked = take(rows.editable, at, False) & (query.tokens == self.denoiser.mask_id)
        logits, new = self.denoiser.encode(query._replace(cache=cache, deferred=masked), None)
        cache = cache.write(new.only(jnp.cumsum(masked, axis=1) == 0).after(logits))
        tokens, log_prob, chosen = jax.vmap(self.fill)(rows.requests, at, logits, masked)
        rows = rows.charged(query)._replace(cache=cache)
        rows = rows.noted(at, tokens, DecodingRecord(jnp.zeros_like(at), log_prob), chosen)
        filled = (jnp.cumsum(masked & ~chosen, axis=1) == 0).sum(axis=1)
        rows = rows.closed(at, start + filled, self.stops)
        return rows._replace(step=rows.step + 1)

    def fill(
        self,
        request: Requests,
        at: Int[Array, " W"],
        logits: Float[Array, "W V"],
        masked: Bool[Array, " W"],
    ) -> Any:
        """Returns one row's proposals, their log-probabilities, and which masks take theirs."""
        sampler = self.sampler.overridden(request.settings)
        log_probs = log_probabilities(logits, self.banned)
        # A mask that waits must get new noise, or its earlier draws would bias the one it keeps.
        key = jax.random.fold_in(jax.random.fold_in(request.keys, at[0]), masked.sum())
        drawn = sampler.draw.sample(jax.random.split(key, len(at)), log_probs)
        entropy = jax.scipy.special.entr(jnp.exp(log_probs)).sum(axis=-1)
        return drawn, pick(log_probs, drawn), cast(Wedlm, sampler.committer).chosen(entropy, masked)

    def finish(self, rows: Rows) -> Result:
        return rows.result(self.stops, self.sampler.calls)

    def finalized(self, before: Rows, after: Rows) -> FinalTokens:
        return after.finalized(run(before.finished, self.width), after.finished)

    def frames(self, rows: Rows) -> Iterator[Frame]:
        while not rows.counters.done.all():
            rows = jax.jit(Streaming.advance)(self, rows)
            yield jax.jit(Rows.frame, static_argnums=2)(rows, self.stops, self.sampler.calls)
