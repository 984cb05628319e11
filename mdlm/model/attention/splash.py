"""Fused attention on TPUs, through JAX's splash attention."""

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

from mdlm.model.attention import fixed_mask, strips
from mdlm.model.attention.parts import ALIGNMENT, Kernel, Part, aligned
from mdlm.model.patterns import Pattern
from mdlm.sampling import Cache, Query

TILE = 512  # A multiple of `ALIGNMENT`.


def kernel(pattern: Pattern, local_reach: int) -> Kernel:
    """Uses a mask made at compile time where that is exact, and an explicit one elsewhere."""
    query, length = pattern.query, pattern.query.positions.shape[1]
    cached = query.cache is not None
    if query.cache is not None and (pattern.clean or query.cache.positions.shape[1] != length):
        return masked
    if not pattern.is_regular:
        return masked
    attend: Kernel = masked
    length += -length % ALIGNMENT
    # A traced reach is that of local layers or of global ones.
    for reach in [None, local_reach] if isinstance(pattern.reach, Array) else [pattern.reach]:
        mask = _mask(length, cached, pattern.block_size, pattern.window, pattern.clean, reach)
        attend = functools.partial(_checked, mask=mask, otherwise=attend)
    # In full attention the order of the slots does not matter, and segment ids hide the padding.
    full = pattern.own().queries.span is None
    return aligned(attend) if full else fixed_mask.right_padded(aligned(attend))


def masked(q: Float[Array, "B L H K"], parts: Sequence[Part]) -> Float[Array, "B L H K"]:
    """Attention under any pattern. Splash takes the mask of only one row at a time."""

    def attend_row(row: Any) -> Float[Array, "L H K"]:
        q, parts = jax.tree.map(lambda x: x[None], row)
        return strips.attend(q, parts, _strip, TILE, TILE)[0]

    return jax.lax.map(attend_row, (q, parts))


def _strip(
    q: Float[Array, "1 T H K"],
    keys: Float[Array, "1 G S K"],
    values: Float[Array, "1 G S K"],
    mask: Bool[Array, "1 T S"],
) -> Float[Array, "1 T H K"]:
    attend = _splash(mask, q.shape[1], TILE)
    return attend(q[0].swapaxes(0, 1), keys[0], values[0]).swapaxes(0, 1)[None]


def _splash(mask: Any, query_tile: int, key_tile: int) -> Any:
    """A function of one row's queries [H L K], and its keys and values [G S K]."""
    tiles: dict[str, Any] = {"block_kv_compute": key_tile, "block_kv_dkv_compute": key_tile}
    for suffix in "", "_dq", "_dkv":  # The forward pass and the two backward ones.
        tiles |= {f"block_q{suffix}": query_tile, f"block_kv{suffix}": key_tile}
    sizes = splash_attention.BlockSizes(**tiles)
    made = splash_attention.make_splash_mha_single_device(mask, block_sizes=sizes)
    # The flag only names a profiler's scope. JAX 0.10.2 traces it, and then branches on it.
    made.fwd_mask_info = made.fwd_mask_info._replace(is_dynamic_mask=None)
    return made


@dataclasses.dataclass(frozen=True, eq=False)
class _Mask(splash_attention.Mask):
    """A static mask over a row's own slots and then the cache's, which splash reads by tiles."""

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
        visibilities = [pattern.own(), pattern.cached()] if cached else [pattern.own()]
        return _Mask(
            length, jax.device_get(tuple(visibility.queries.span for visibility in visibilities))
        )


def _checked(
    q: Float[Array, "B L H K"], parts: Sequence[Part], mask: _Mask, otherwise: Kernel
) -> Float[Array, "B L H K"]:
    real, exact = parts[0].visibility.keys.present, jnp.array(True)
    for part, span in zip(parts, mask.spans, strict=True):
        exact &= fixed_mask.spans_slots(part.visibility, jax.tree.map(jnp.asarray, span), real)
    return fixed_mask.either(exact, functools.partial(_fused, mask), otherwise, q, parts)


def _fused(
    mask: _Mask, q: Float[Array, "B L H K"], parts: Sequence[Part]
) -> Float[Array, "B L H K"]:
    by_head = splash_attention.MultiHeadMask([mask] * q.shape[2])
    tile = math.gcd(q.shape[1], TILE)
    attend = _splash(by_head, tile, tile)
    keys, values, visibilities = zip(*parts, strict=True)
    document = visibilities[0].queries.document  # A cache has the same, if there are any.
    document = jnp.zeros(q.shape[:2], jnp.int32) if document is None else document
    seen = jnp.hstack(
        [jnp.where(visibility.keys.present, document, -1) for visibility in visibilities]
    )
    return jax.vmap(attend)(
        q.swapaxes(1, 2),
        jnp.concatenate(keys, axis=2),
        jnp.concatenate(values, axis=2),
        splash_attention.SegmentIds(document, seen),
    ).swapaxes(1, 2)
