"""Logits that are made a few positions at a time, so that a loss never holds those of a row."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mdlm.core.sizes import round_up
from mdlm.model.axes import batch_shards
from mdlm.model.config import ModelConfig
from mdlm.sampling import Cache, Query


def chunk_length(config: ModelConfig, rows: int) -> int:
    """How many positions of a batch of `rows` a loss makes logits for at a time. 0 is all."""
    local_rows = math.ceil(rows / batch_shards(config.mesh))
    return math.ceil(config.logits_at_once / (local_rows * config.vocab_size))


class Logits(NamedTuple):
    hidden: Any  # Arrays that begin [B, L].
    head: Callable[[Any], Float[Array, "B n V"]]  # Of any n positions of them.
    chunk: int = 0  # The most positions at a time. 0 is all.

    @classmethod
    def of(cls, model: Any, query: Query) -> "Logits":
        """A denoiser without `deferred` gives them all at once."""
        if hasattr(type(model), "deferred"):  # Not what a wrapper would pass on.
            return model.deferred(query)
        return cls(model(query, query.tokens.shape[1]), lambda logits: logits)

    @classmethod
    def encoded(cls, model: Any, query: Query) -> tuple["Logits", Cache]:
        """The same for the clean pass."""
        if hasattr(type(model), "encode_deferred"):
            return model.encode_deferred(query)
        logits, cache = model.encode(query, None)
        return cls(logits, lambda logits: logits), cache

    def whole(self) -> Float[Array, "B L V"]:
        return self.head(self.hidden)

    def map(self, score: Callable[..., Any], *others: Any) -> Any:
        """`score(logits, *others)`, for a score of each position alone. All arrays begin [B, L].

        Any of `others` may be `Logits` too, and `score` then gets their values for the same chunk.
        The backward pass makes each chunk's logits again.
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
