"""The left-to-right loop of `ar` and `speculative`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from .calls import Canvas
from .draw import log_probabilities
from .results import Decoded, FinalTokens, Frame
from .rows import Rows, run, take
from .rules.speculative import Speculative
from .sampler import Sampler
from .stops import Stops


class Causal(NamedTuple):
    """Autoregressive decoding, with optional speculative drafts.

    Each round begins with the lead, which is the last final token and is not in the cache yet.
    Sampling noise is keyed by position, so at any temperature drafts change how many tokens a round
    yields, but never which.
    """

    denoiser: Any
    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]

    def begin(self, canvas: Canvas, keys: Key[Array, " B"]) -> Rows:
        rows, logits = Rows.of(canvas, keys).prefilled(self.denoiser)
        start = rows.finished
        logits = jnp.where(start[:, None, None] > 0, logits, self.denoiser.first_logits[None, None])
        at = start[:, None]
        return rows.written(at, self.draw(rows, at, logits), start + 1, self.stops)

    def advance(self, rows: Rows) -> Rows:
        assert rows.cache is not None
        cache, drafts = rows.cache, isinstance(self.sampler.committer, Speculative)
        at = run(rows.finished - 1, self.denoiser.block_size if drafts else 1)
        query = rows.query(at)._replace(cache=cache)
        if drafts:
            drafted = self.draw(rows, at, self.denoiser(query, at.shape[1]))
            tokens = jnp.where(at < rows.finished[:, None], query.tokens, drafted)
            rows, query = rows.charged(query), query._replace(tokens=tokens)
        logits, new = self.denoiser.encode(query, None)
        following = self.draw(rows, at + 1, logits)
        matches = jnp.cumprod(query.tokens[:, 1:] == following[:, :-1], axis=1).sum(axis=1)
        # Cache entries of rejected drafts are at or after the next lead, so they are never read.
        rows = rows.charged(query)._replace(cache=cache.write(new))
        return rows.written(at + 1, following, rows.finished + matches + 1, self.stops)

    def draw(
        self, rows: Rows, at: Int[Array, "B n"], logits: Float[Array, "B n V"]
    ) -> Int[Array, "B n"]:
        """Returns a token for each position in `at`: sampled if editable, or else the given."""
        keys = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))(rows.keys, at)
        log_probs = jax.vmap(log_probabilities, (0, None))(logits, self.banned)
        drawn = jax.vmap(self.sampler.draw.sample)(keys, log_probs)
        return jnp.where(take(rows.editable, at, False), drawn, take(rows.tokens, at, 0))

    def finish(self, rows: Rows) -> Decoded:
        return rows.decoded(self.stops).costing(self.sampler.calls)

    def finalized(self, before: Rows, after: Rows) -> FinalTokens:
        """Returns the tokens from the old lead up to the new, so that `begin`'s is included."""
        return after.finalized(
            run(before.finished - 1, self.denoiser.block_size), after.finished - 1
        )

    def frames(self, rows: Rows) -> Iterator[Frame]:
        yield self._frame(rows)
        while not rows.counters.done.all():
            rows = jax.jit(Causal.advance)(self, rows)
            yield self._frame(rows)

    @jax.jit
    def _frame(self, rows: Rows) -> Frame:
        return Frame(self.finish(rows), jnp.full(rows.final.shape, jnp.nan), rows.final)
