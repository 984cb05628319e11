"""Which slots attend to which: a few numbers for each slot, and one rule that makes a mask."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mdlm.sampling.denoiser import Query

Span = tuple[Int[Array, "*rows L"], Int[Array, "*rows L"]]  # From a position to before another.


class QuerySlots(NamedTuple):
    """Here and for keys, a field of None restricts nothing and costs nothing."""

    span: Span | None
    document: Int[Array, "*rows L"] | None = None
    twin: Int[Array, "*rows L"] | None = None  # A shadow's position, and -1 for a real slot.


class KeySlots(NamedTuple):
    position: Int[Array, "*rows S"]
    present: Bool[Array, "*rows S"]
    document: Int[Array, "*rows S"] | None = None
    shown: Bool[Array, "*rows S"] | None = None  # To shadows.


class Visibility(NamedTuple):
    """What some queries see of some keys. Slices of the two sides describe a tile."""

    queries: QuerySlots
    keys: KeySlots

    def mask(self) -> Bool[Array, "*rows #L S"]:
        queries, keys = self
        position, mask = keys.position[..., None, :], keys.present[..., None, :]
        if queries.twin is not None and keys.shown is not None:
            twin = queries.twin[..., None]
            by_shadow = keys.shown[..., None, :] & ~(mask & (position == twin))
            mask = jnp.where(twin >= 0, by_shadow, mask)
        if queries.span is not None:
            start, end = queries.span
            mask &= (position >= start[..., None]) & (position < end[..., None])
        if queries.document is not None and keys.document is not None:
            mask &= queries.document[..., None] == keys.document[..., None, :]
        return mask


class Pattern(NamedTuple):
    """Without blocks, a slot sees everything. With them it sees `window` positions at most.

    A noisy slot sees its own block, and the cache strictly before that. A clean one sees all up to
    the end of its block. Token-causal attention is the clean pattern with blocks of 1.
    """

    query: Query
    block_size: int
    window: int
    clean: bool
    reach: Int[Array, ""] | int | None = None  # A local layer sees no further to either side.

    def own(self) -> Visibility:
        """Of the query's slots."""
        query, span, twin, shown = self.query, None, None, None
        if self.block_size:
            end = self._block_end()
            span = end - (self.window if self.clean else self.block_size), end
        if query.shadows is not None:
            twin, shown = jnp.where(query.shadows.slots, query.positions, -1), query.shadows.see
        return Visibility(
            QuerySlots(self._near(span), query.documents, twin),
            KeySlots(query.positions, query.present, query.documents, shown),
        )

    def cached(self) -> Visibility:
        """Of the cache's slots."""
        query, span = self.query, None
        assert query.cache is not None
        if self.block_size:
            end = self._block_end()
            first = jnp.broadcast_to(query.positions[:, :1], end.shape)
            span = end - self.window, first if self.clean else end - self.block_size
        return Visibility(
            QuerySlots(self._near(span), query.documents),
            KeySlots(query.cache.positions, query.cache.positions >= 0, query.documents),
        )

    def _near(self, span: Span | None) -> Span | None:
        positions, spans = self.query.positions, [span] if span else []
        if self.reach is not None:
            spans.append((positions - self.reach, positions + self.reach + 1))
        if self.query.lookahead is not None:
            spans.append((jnp.zeros_like(positions), positions + self.query.lookahead + 1))
        if not spans:
            return None
        starts, ends = zip(*spans, strict=True)
        return functools.reduce(jnp.maximum, starts), functools.reduce(jnp.minimum, ends)

    def _block_end(self) -> Int[Array, "B L"]:
        positions = self.query.positions
        return positions - (positions - positions[:, :1]) % self.block_size + self.block_size
