"""FlashAttention-2 (arXiv 2307.08691) as XLA loops, for any pattern, platform and type.

R query heads share a K/V head. A row is N tiles of T queries, and M tiles of U keys. Each pass is
written for one tile of one head, and skips the tiles of the other side that are wholly masked.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mdlm.model.attention.parts import Part
from mdlm.model.patterns import Visibility

CPU_TILE = 256
ACCELERATOR_TILE = 1024  # Each tile costs several kernel launches there.

Tiles = Float[Array, "B G #R _ T K"]
Run = tuple[Int[Array, "B 1 1 _"], Int[Array, "B 1 1 _"]]  # For each tile, those of the other side.


def attend(
    q: Float[Array, "B L H K"], parts: Sequence[Part], max_tile: int
) -> Float[Array, "B L H K"]:
    """One softmax over all `parts`. A slot that sees nothing gets zeros."""
    rows, length, heads, width = q.shape

    def even_tile(size: int) -> int:
        return 8 * math.ceil(size / math.ceil(size / max_tile) / 8)

    def tiled(x: Array, tile: int, mode: str = "constant") -> Array:
        padding = [(0, -size % tile if axis == 3 else 0) for axis, size in enumerate(x.shape)]
        return jnp.pad(x, padding, mode).reshape(*x.shape[:3], -1, tile, *x.shape[4:])

    def tiled_part(part: Part) -> Part:
        # A few queries still take a long cache in large tiles.
        key_tile = tile if length > max_tile else even_tile(part.keys.shape[2])
        queries, keys = jax.tree.map(lambda x: x[:, None, None], part.visibility)
        # Added keys are absent. Added queries copy the last, so that they need no further tiles.
        queries = jax.tree.map(lambda x: tiled(x, tile, "edge"), queries)
        by_key = part.keys[:, :, None], part.values[:, :, None], keys
        *entries, keys = jax.tree.map(lambda x: tiled(x, key_tile), by_key)
        return Part._make([*entries, Visibility(queries, keys)])

    tile = even_tile(length)
    q = q.swapaxes(1, 2).reshape(rows, parts[0].keys.shape[1], -1, length, width)
    mixed = _attend(tiled(q, tile), list(map(tiled_part, parts)))
    return mixed.reshape(rows, heads, -1, width)[:, :, :length].swapaxes(1, 2)


def _map_tiles(body: Callable[..., Any], inputs: Any, like: Any) -> Any:
    """Fills arrays like those of `like`, which are [B G R N T ...], with `body(tile, *inputs)`.

    An input's G and R may be 1, for what heads share. Heads are vectorised. Rows and tiles are
    looped over, since each has its own tiles to skip.
    """

    def tile(row: Any, index: Array) -> Any:
        outputs = _over_heads(_over_heads(lambda head: body(index, *head)))(row)
        return tuple(x.astype(to.dtype) for x, to in zip(outputs, like, strict=True))

    indices = jnp.arange(like[0].shape[3])
    outputs = jax.lax.map(lambda row: jax.lax.map(lambda i: tile(row, i), indices), inputs)
    return tuple(jnp.moveaxis(x, 1, 3) for x in outputs)


def _over_heads(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Maps the first axis. Arrays in which it is 1 are shared."""

    def mapped(tree: Any) -> Any:
        axes = jax.tree.map(lambda x: 0 if len(x) > 1 else None, tree)
        size = max(map(len, jax.tree.leaves(tree)))
        tree = jax.tree.map(lambda x: x if len(x) > 1 else x[0], tree)
        return jax.vmap(function, (axes,), axis_size=size)(tree)

    return mapped


def live_tiles(visibility: Visibility) -> Bool[Array, "*rows N M"]:
    """For slots in tiles, False where a tile of queries surely sees nothing of a tile of keys."""
    queries, keys = visibility
    seen = keys.present if keys.shown is None else keys.present | keys.shown

    def overlap(low: Array, high: Array, values: Array) -> Array:
        least = values.min(axis=-1, where=seen, initial=jnp.iinfo(values.dtype).max)
        most = values.max(axis=-1, where=seen, initial=-1)
        low, high = low.min(axis=-1, keepdims=True), high.max(axis=-1, keepdims=True)
        return (most[..., None, :] >= low) & (least[..., None, :] <= high)

    live = seen.any(axis=-1)[..., None, :]
    if queries.span is not None:
        live &= overlap(queries.span[0], queries.span[1] - 1, keys.position)
    if queries.document is not None and keys.document is not None:
        live &= overlap(queries.document, queries.document, keys.document)
    return live


def _runs(q: Tiles, part: Part, axis: int) -> Run:
    """From the first live tile along `axis` to after the last."""
    live = jnp.broadcast_to(
        live_tiles(part.visibility), (len(q), 1, 1, q.shape[3], part.keys.shape[3])
    )
    index = jax.lax.broadcasted_iota(jnp.int32, live.shape, live.ndim + axis)
    first = index.min(axis, where=live, initial=live.shape[axis])
    return first, (index + 1).max(axis, where=live, initial=0)


@jax.custom_vjp
def _attend(q: Tiles, parts: list[Part]) -> Tiles:
    return _forward(q, parts)[0]


def _forward(q: Tiles, parts: list[Part]) -> tuple[Tiles, Any]:
    runs = [_runs(q, part, -1) for part in parts]
    like = q, jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)
    mixed, log_total = _map_tiles(_mix, (q, parts, runs), like)
    return mixed, (q, parts, runs, mixed, log_total)


def _backward(saved: Any, d_mixed: Tiles) -> tuple[Tiles, list[Any]]:
    q, parts, runs, mixed, log_total = saved
    outcome = log_total, d_mixed, jnp.sum(mixed.astype(jnp.float32) * d_mixed, axis=-1)

    def d_part(part: Part) -> Any:
        like = jax.ShapeDtypeStruct((*q.shape[:3], *part.keys.shape[3:]), part.keys.dtype)
        by_head = _map_tiles(_d_entries, (q, outcome, part, _runs(q, part, -2)), (like, like))
        return Part._make([*(x.sum(axis=2, keepdims=True) for x in by_head), None])

    (d_q,) = _map_tiles(_d_queries, (q, outcome, parts, runs), (q,))
    return d_q, list(map(d_part, parts))


_attend.defvjp(_forward, _backward)


def _mix(i: Int[Array, ""], q: Any, parts: list[Part], runs: Any) -> tuple[Array, Array]:
    q = q[i]

    def step(part: Part, j: Int[Array, ""], state: Any) -> Any:
        top, total, mixed = state
        scores = _scores(q, part, i, j)
        new_top = jnp.maximum(top, scores.max(axis=1))
        weights, kept = jnp.exp(scores - new_top[:, None]), jnp.exp(top - new_top)
        mixed = kept[:, None] * mixed + _dot(weights, part.values[j])
        return new_top, kept * total + weights.sum(axis=1), mixed

    zeros = jnp.zeros(len(q), jnp.float32)
    state = zeros - 1e30, zeros, jnp.zeros(q.shape, jnp.float32)
    top, total, mixed = _fold(step, i, parts, runs, state)
    total = jnp.maximum(total, 1e-30)
    return mixed / total[:, None], top + jnp.log(total)


def _d_queries(i: Int[Array, ""], q: Any, outcome: Any, parts: list[Part], runs: Any) -> Any:
    q, outcome = _at((q, outcome), i)

    def step(part: Part, j: Int[Array, ""], d_q: Float[Array, "T K"]) -> Float[Array, "T K"]:
        return d_q + _dot(_d_scores(q, outcome, part, i, j)[1], part.keys[j])

    return (_fold(step, i, parts, runs, jnp.zeros(q.shape, jnp.float32)),)


def _d_entries(j: Int[Array, ""], q: Any, outcome: Any, part: Part, run: Any) -> Any:
    def step(part: Part, i: Int[Array, ""], sums: Any) -> Any:
        tile, its_outcome = _at((q, outcome), i)
        weights, d_scores = _d_scores(tile, its_outcome, part, i, j)
        return sums[0] + _dot(d_scores.T, tile), sums[1] + _dot(weights.T, its_outcome[1])

    return _fold(step, j, [part], [run], (jnp.zeros(part.keys.shape[1:], jnp.float32),) * 2)


def _fold(
    step: Callable[..., Any], tile: Int[Array, ""], parts: list[Part], runs: Any, state: Any
) -> Any:
    for part, (first, end) in zip(parts, runs, strict=True):
        state = jax.lax.fori_loop(first[tile], end[tile], functools.partial(step, part), state)
    return state


def _scores(
    q: Float[Array, "T K"], part: Part, i: Int[Array, ""], j: Int[Array, ""]
) -> Float[Array, "T U"]:
    mask = Visibility(_at(part.visibility.queries, i), _at(part.visibility.keys, j)).mask()
    return jnp.where(mask, _dot(q, part.keys[j].T), -jnp.inf)


def _d_scores(
    q: Float[Array, "T K"], outcome: Any, part: Part, i: Int[Array, ""], j: Int[Array, ""]
) -> tuple[Float[Array, "T U"], Float[Array, "T U"]]:
    """A tile's softmax weights, made again, and the gradient of its scores."""
    log_total, d_mixed, mean_d_weight = outcome
    weights = jnp.exp(_scores(q, part, i, j) - log_total[:, None])
    return weights, weights * (_dot(d_mixed, part.values[j].T) - mean_d_weight[:, None])


def _dot(left: Float[Array, "a b"], right: Float[Array, "b c"]) -> Float[Array, "a c"]:
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _at(tree: Any, tile: Int[Array, ""]) -> Any:
    return jax.tree.map(lambda x: x[tile], tree)
