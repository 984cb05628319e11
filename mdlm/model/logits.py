"""Lazy logits, computed a few positions at a time so that a loss never holds a whole row's."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mdlm.core.sizes import round_up
from mdlm.model.axes import batch_shards
from mdlm.model.config import ModelConfig
from mdlm.sampling import Cache, Query
from mdlm.sampling.denoiser import (
    CachingDenoiser,
    Denoiser,
)


def chunk_length(config: ModelConfig, rows: int) -> int:
    """Returns how many positions get logits at a time in a batch of `rows`. 0 means all."""
    local_rows = math.ceil(rows / batch_shards(config.mesh))
    return math.ceil(config.logits_at_once / (local_rows * config.vocab_size))


class Logits(NamedTuple):
    """Hidden states, and the output head that turns them into logits on demand."""

    hidden: Any  # A pytree of arrays with the leading axes [B, L].
    head: Callable[[Any], Float[Array, "B n V"]]  # Maps any n positions of `hidden` to logits.
    chunk: int = 0  # The most positions at a time. 0 is all.

    @classmethod
    def of(cls, model: Denoiser, query: Query) -> "Logits":
        """Runs the model on `query`. One without `deferred` computes all its logits at once."""
        if hasattr(type(model), "deferred"):  # Ignores a method that a wrapper only forwards.
            return cast(DeferringDenoiser, model).deferred(query)
        return cls(model(query, query.tokens.shape[1]), lambda logits: logits)

    @classmethod
    def encoded(cls, model: Denoiser, query: Query) -> tuple["Logits", Cache]:
        """Like `of`, but for the clean pass, `encode`. Also returns the cache."""
        if hasattr(type(model), "encode_deferred"):
            return cast(DeferringDenoiser, model).encode_deferred(query)
        logits, cache = cast(CachingDenoiser, model).encode(query, None)
        return cls(logits, lambda logits: logits), cache

    def whole(self) -> Float[Array, "B L V"]:
        return self.head(self.hidden)

    def map(self, score: Callable[..., Any], *others: Any) -> Any:
        """Computes `score(logits, *others)` in chunks. It must treat positions independently.

        All arrays have the leading axes [B, L]. Any of `others` may be `Logits` too, and `score`
        then gets their values for the same chunk. The backward pass recomputes each chunk's logits.
        """
        sources = [
            x if isinstance(x, Logits) else Logits(jax.tree.map(jnp.asarray, x), lambda x: x)
            for x in (self, *others)
        ]

        def scored(parts: list[Any]) -> Any:
            return score(*(x.head(part) for x, part in zip(sources, parts, strict=True)))

        inputs = [x.hidden for x in sources]
        rows, length = jax.tree.leaves(self.hidden)[0].shape[:2]
        if not 0 < self.chunk < length:
            return scored(inputs)
        count = round_up(length, self.chunk) // self.chunk

        def split(x: Array) -> Array:
            padding = [(0, 0), (0, -length % count), *[(0, 0)] * (x.ndim - 2)]
            return jnp.pad(x, padding, "edge").reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1)

        def join(x: Array) -> Array:
            return x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :length]

        parts = jax.tree.map(split, inputs)
        return jax.tree.map(join, jax.lax.map(jax.checkpoint(scored), parts))


class DeferringDenoiser(Denoiser, Protocol):
    """A model that can put off computing its logits, so that a loss makes them in chunks."""

    def deferred(self, query: Query, edits: bool = False) -> Logits: ...
    def encode_deferred(self, query: Query) -> tuple[Logits, Cache]: ...
