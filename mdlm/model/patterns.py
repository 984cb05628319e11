"""Attention patterns, stored as a few numbers per slot from which a mask is computed."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mdlm.sampling.denoiser import Query

Span = tuple[Int[Array, "*rows L"], Int[Array, "*rows L"]]  # A half-open range of positions.


class QuerySlots(NamedTuple):
    """The query side of a pattern. Here and for keys, a None field has no effect and no cost."""

    span: Span | None
    document: Int[Array, "*rows L"] | None = None
    twin: Int[Array, "*rows L"] | None = None  # A shadow slot's position, or -1 if real.


class KeySlots(NamedTuple):
    position: Int[Array, "*rows S"]
    present: Bool[Array, "*rows S"]
    document: Int[Array, "*rows S"] | None = None
    shown: Bool[Array, "*rows S"] | None = None  # Whether shadow slots may attend to it.


class Visibility(NamedTuple):
    """Which keys each query attends to. Slicing both sides describes a tile of the mask."""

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
    """The attention pattern of a pass: full without blocks, and within `window` with them.

    In a noisy (denoising) pass, a slot sees its own block and the cache strictly before that. In a
    clean pass, over final tokens, it sees everything up to the end of its block. Token-causal
    attention is the clean pattern with blocks of 1.

    With `query.deferred`, a block is causal too, and in either pass the deferred slots come last.
    With `context`, a slot sees that span of the cache, and the slots whose span has the same end.
    """

    query: Query
    block_size: int
    window: int
    clean: bool
    reach: Int[Array, ""] | int | None = None  # How far a local layer sees to either side.
    context: Span | None = None

    @property
    def is_regular(self) -> bool:
        """Whether each slot's keys follow from its position, as a fixed mask needs."""
        return self.query.shadows is None and self.query.deferred is None and self.context is None

    def own(self) -> Visibility:
        """Returns the visibility of the query's own slots."""
        query, span, twin, shown = self.query, None, None, None
        order = visible_order = query.positions
        if self.context is not None:
            block = self.context[1]
            return Visibility(QuerySlots(None, block), KeySlots(order, query.present, block))
        if self.block_size:
            end = self._block_end()
            span = end - (self.window if self.clean else self.block_size), end
        if query.deferred is not None:
            assert span is not None
            # Each block gets twice its range of numbers, and a clean pass counts as one block.
            size, origin = (order.shape[1], 0) if self.clean else (self.block_size, span[0])
            visible_order = origin + order
            order = visible_order + size * query.deferred
            span = origin + span[0], order + 1
        if query.shadows is not None:
            twin, shown = jnp.where(query.shadows.slots, visible_order, -1), query.shadows.see
        return Visibility(
            QuerySlots(self._near(span), query.documents, twin),
            KeySlots(order, query.present, query.documents, shown),
        )

    def cached(self) -> Visibility:
        """Returns the visibility of the cache's slots."""
        query, span = self.query, self.context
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
