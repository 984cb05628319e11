"""Caching strategies, which decide how the passes over one block see the rest of the row."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .cache import Cache
from .denoiser import BlockDenoiser, CachingDenoiser, Query, hidden_states
from .rows import Rows, run, take
from .sampler import Sampler

_WIDTHS = 4  # A variable-width pass is compiled at this many widths, and runs the smallest fit.


class BlockWindow(NamedTuple):
    """The positions of each row's current block, and what a pass over it costs."""

    positions: Int[Array, "B n"]  # Positions past the end of the row come last.
    extra: Int[Array, " B"]  # How many positions each pass computes besides the block's.
    calls: Int[ArrayLike, "#B"] = 1  # The model calls per pass.
    first: Float[Array, "B n V"] | None = None  # The first pass's logits, if they are known.


class CachedContext(NamedTuple):
    """The exact KV cache of a block model, filled by a clean pass over each finished block."""

    denoiser: BlockDenoiser

    def begin(self, rows: Rows) -> Rows:
        return _at_block_edge(rows, self.denoiser.block_size).prefilled(self.denoiser)[0]

    def open(self, rows: Rows) -> tuple[Rows, BlockWindow]:
        return rows, BlockWindow(run(rows.finished, self.denoiser.block_size), 0 * rows.finished)

    def call(self, rows: Rows, query: Query, last: int) -> Float[Array, "B W *D"]:
        return hidden_states(self.denoiser, query._replace(cache=rows.cache), last)

    def close(self, rows: Rows, view: BlockWindow) -> Rows:
        """Encodes the finished block into the cache. The last denoising pass still saw masks."""
        assert rows.cache is not None
        query = rows.query(view.positions)._replace(cache=rows.cache)

        def encode() -> Cache:
            return self.denoiser.encode(query, None)[1]

        def skip() -> Cache:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(encode))

        cache = rows.cache.write(jax.lax.cond(rows.counters.done.all(), skip, encode))
        return rows._replace(cache=cache).charged(query)


class UncachedContext(NamedTuple):
    """Runs a block model without a cache: every pass first encodes all earlier blocks again."""

    denoiser: BlockDenoiser

    def begin(self, rows: Rows) -> Rows:
        return _at_block_edge(rows, self.denoiser.block_size)

    def open(self, rows: Rows) -> tuple[Rows, BlockWindow]:
        block = run(rows.finished, self.denoiser.block_size)
        return rows, BlockWindow(block, extra=rows.finished, calls=1 + (rows.finished > 0))

    def call(self, rows: Rows, query: Query, last: int) -> Float[Array, "B W *D"]:
        def call(slots: int) -> Float[Array, "B W *D"]:
            _, cache = self.denoiser.encode(rows.before(rows.finished, slots), None)
            return hidden_states(self.denoiser, query._replace(cache=cache), last)

        return _narrowest(call, rows, rows.finished)

    def close(self, rows: Rows, view: BlockWindow) -> Rows:
        return rows


class ApproximateContext(NamedTuple):
    """Fast-dLLM's approximate caches for a full-sequence model (arXiv 2505.22618).

    A block's first pass covers the whole row and stores its keys and values. Later passes compute
    only the block, and with `prefix` also everything after it, so the stored entries do not reflect
    newly committed tokens. The first pass yields logits, so `call` returns logits too, whereas the
    other contexts return hidden states.
    """

    denoiser: CachingDenoiser
    sampler: Sampler

    def begin(self, rows: Rows) -> Rows:
        return rows

    def open(self, rows: Rows) -> tuple[Rows, BlockWindow]:
        size = rows.tokens.shape[1]
        whole = rows.before(rows.length, size)
        wanted = rows.editable & (whole.positions >= rows.finished[:, None])
        block = jnp.sort(jnp.where(wanted, whole.positions, size))[:, : self.sampler.cached_block]
        logits, cache = self.denoiser.encode(whole, jnp.minimum(block, size - 1))
        inside = wanted & (whole.positions <= block[:, -1:])
        after = whole.present & ~inside & (whole.positions > block[:, :1])
        computed = inside | (after & (self.sampler.cache == "prefix"))
        extra = (computed & ~inside).sum(axis=1)
        rows = rows._replace(cache=cache.only(~computed)).charged(whole)
        asks = any(rule.asks for rule in self.sampler.rules)
        return rows, BlockWindow(block, extra, first=None if asks else logits)

    def call(self, rows: Rows, query: Query, last: int) -> Float[Array, "B W V"]:
        assert rows.cache is not None
        query = query._replace(cache=rows.cache)
        if self.sampler.cache == "dual":
            return self.denoiser(query, last)
        start, uncached = query.positions[:, 0], rows.cache.positions < 0

        def call(slots: int) -> Float[Array, "B W V"]:
            rest = rows.query(run(start, slots))
            inside: Bool[Array, "B n W"] = rest.positions[..., None] == query.positions[:, None]
            present = rest.present & take(uncached, rest.positions, False) & ~inside.any(axis=-1)
            rest = rest._replace(present=present)
            return self.denoiser(rest.followed_by(query, self.denoiser), last)

        return _narrowest(call, rows, rows.length - start)

    def close(self, rows: Rows, view: BlockWindow) -> Rows:
        return rows._replace(cache=None)


def _at_block_edge(rows: Rows, block_size: int) -> Rows:
    """Rounds `finished` down to a block boundary, so a block may start with prompt tokens."""
    return rows._replace(finished=rows.finished - rows.finished % block_size)


def _narrowest(
    call: Callable[[int], Float[Array, "B W *D"]], rows: Rows, needed: Int[Array, " B"]
) -> Float[Array, "B W *D"]:
    unit = math.ceil(rows.tokens.shape[1] / _WIDTHS)
    calls = [functools.partial(call, unit * (i + 1)) for i in range(_WIDTHS)]
    return jax.lax.switch(((needed * ~rows.counters.done).max() - 1) // unit, calls)
