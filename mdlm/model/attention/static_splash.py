"""Splash attention with a mask made at compile time, for rows whose positions are their slots."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention
from jaxtyping import Array, Bool, Float

from mdlm.model.attention import guard, splash
from mdlm.model.attention.flash import Kernel, Part
from mdlm.model.patterns import Pattern
from mdlm.sampling import Cache, Query


def before(otherwise: Kernel, pattern: Pattern, local_reach: int) -> Kernel:
    """A kernel that takes a static mask where that is exact."""
    query, length = pattern.query, pattern.query.positions.shape[1]
    cached = query.cache is not None
    if query.cache is not None and (pattern.clean or query.cache.positions.shape[1] != length):
        return otherwise
    if query.shadows is not None or length % 128:
        return otherwise
    # A traced reach is that of local layers or of global ones.
    for reach in [None, local_reach] if isinstance(pattern.reach, Array) else [pattern.reach]:
        mask = _mask(length, cached, pattern.block_size, pattern.window, pattern.clean, reach)
        otherwise = functools.partial(_attend, mask=mask, otherwise=otherwise)
    return otherwise


@dataclasses.dataclass(frozen=True, eq=False)
class _Mask(splash_attention.Mask):
    """Of a row's own slots and then the cache's. Splash reads it by tiles, and keeps each once."""

    length: int
    spans: tuple[Any, ...]  # A part's span of slots or None, in NumPy.

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, self.length * len(self.spans)

    def __getitem__(self, tile: tuple[slice, slice]) -> Bool[np.ndarray, "_ _"]:
        rows, columns = (np.arange(size)[at] for size, at in zip(self.shape, tile, strict=True))
        part, slots = columns[0] // self.length, columns[None] % self.length
        if self.spans[part] is None:
            return np.ones((len(rows), len(columns)), bool)
        start, end = (x[0, rows, None] for x in self.spans[part])
        return (slots >= start) & (slots < end)


@functools.cache
def _mask(
    length: int, cached: bool, block_size: int, window: int, clean: bool, reach: int | None
) -> _Mask:
    with jax.ensure_compile_time_eval():
        slots = jnp.arange(length)[None]
        query = Query(slots, slots, slots >= 0, cache=Cache(slots, slots, slots))
        pattern = Pattern(query, block_size, window, clean, reach)
        sights = [pattern.own(), pattern.cached()] if cached else [pattern.own()]
        return _Mask(length, jax.device_get(tuple(sight.queries.span for sight in sights)))


def _attend(
    q: Float[Array, "B L H K"], parts: Sequence[Part], mask: _Mask, otherwise: Kernel
) -> Float[Array, "B L H K"]:
    real, exact = parts[0].sight.keys.present, jnp.array(True)
    for part, span in zip(parts, mask.spans, strict=True):
        exact &= guard.spans_slots(part.sight, jax.tree.map(jnp.asarray, span), real)
    return guard.either(exact, functools.partial(_fused, mask), otherwise, q, parts)


def _fused(
    mask: _Mask, q: Float[Array, "B L H K"], parts: Sequence[Part]
) -> Float[Array, "B L H K"]:
    by_head = splash_attention.MultiHeadMask([mask] * q.shape[2])
    kernel = splash.kernel(by_head, math.gcd(q.shape[1], splash.TILE))
    keys, values, sights = zip(*parts, strict=True)
    document = sights[0].queries.document  # A cache has the same, if there are any.
    document = jnp.zeros(q.shape[:2], jnp.int32) if document is None else document
    seen = jnp.hstack([jnp.where(sight.keys.present, document, -1) for sight in sights])
    return jax.vmap(kernel)(
        q.swapaxes(1, 2),
        jnp.concatenate(keys, axis=2),
        jnp.concatenate(values, axis=2),
        splash_attention.SegmentIds(document, seen),
    ).swapaxes(1, 2)
