"""All that the sampling loop knows of a model.

Axis letters, here and everywhere: B rows, L slots of a row, W slots of its window (the last W,
which hold everything editable), S slots of a cache, V tokens, D model width.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .cache import Cache


class Shadows(NamedTuple):
    """Extra masks that share the positions of real slots, and that no real slot attends to."""

    slots: Bool[Array, "B L"]
    see: Bool[Array, "B L"]  # What they attend to, apart from each one's real twin.


class Query(NamedTuple):
    """The input of one model call. A model gets optional fields only if it has their ability."""

    tokens: Int[Array, "B L"]
    positions: Int[Array, "B L"]
    present: Bool[Array, "B L"]  # What real slots attend to: no padding, and no shadow.
    embeddings: Float[Array, "B L D"] | None = None  # In place of those of the tokens.
    shadows: Shadows | None = None
    memory: Float[Array, "B L D"] | None = None  # The model's own. Zeros are an empty one.
    cache: Cache | None = None  # Stands for other tokens of the row.
    # Only in training, where a cache has the query's own slots.
    documents: Int[Array, "B L"] | None = None  # A slot attends to those with its number.
    lookahead: Int[Array, "B 1"] | None = None  # And to none further to its right than this.

    @classmethod
    def of(cls, tokens: Int[Array, "B L"], present: Bool[Array, "B L"]) -> "Query":
        """Numbers the positions from each row's first real token, in training and sampling."""
        return cls(tokens, jnp.maximum(jnp.cumsum(present, axis=-1) - 1, 0), present)

    @property
    def starts(self) -> Bool[Array, "B L"]:
        """The slots that begin a row or a document."""
        starts = self.positions == 0
        if self.documents is None:
            return starts
        return starts | (self.documents != jnp.roll(self.documents, 1, axis=1))

    def followed_by(self, other: "Query", denoiser: Any) -> "Query":
        """The slots of both, with plain values for the fields that only one has."""

        def join(field: str, plain: Callable[[Query, Any], Any]) -> Any:
            values = getattr(self, field), getattr(other, field)
            like = values[values[0] is None]
            if like is None:
                return None
            parts = zip((self, other), values, strict=True)
            filled = [plain(part, like) if value is None else value for part, value in parts]
            return jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *filled)

        return Query(
            tokens=jnp.concatenate([self.tokens, other.tokens], axis=1),
            positions=jnp.concatenate([self.positions, other.positions], axis=1),
            present=jnp.concatenate([self.present, other.present], axis=1),
            embeddings=join("embeddings", lambda q, _: denoiser.table[q.tokens]),
            shadows=join("shadows", lambda q, _: Shadows(jnp.zeros_like(q.present), q.present)),
            memory=join("memory", lambda q, like: jnp.zeros((*q.tokens.shape, like.shape[2]))),
            cache=self.cache or other.cache,
        )

    def attention_mask(self) -> Bool[Array, "B #L L"]:
        """Whether a slot (axis 1) attends to another (axis 2)."""
        if self.shadows is None:
            return self.present[:, None]
        twin = (self.positions[:, :, None] == self.positions[:, None]) & self.present[:, None]
        by_shadow = self.shadows.see[:, None] & ~twin
        return jnp.where(self.shadows.slots[..., None], by_shadow, self.present[:, None])


@runtime_checkable
class Denoiser(Protocol):
    """A pytree that predicts clean tokens. Its leaves are traced, so new weights do not compile.

    It may say which `noise` it was trained to remove: "mask" (the default), "uniform" or "none".
    It may also have `abilities`, a set of these:

    - "embeddings": it has a `table` [V, D] of input embeddings, and reads `query.embeddings`.
    - "shadows": it attends by `query.attention_mask()`.
    - "history": it has a `table`, reads `query.memory`, and `remember(memory, tokens)` gives the
      memory for the next step.
    - "self_conditioning": it has a `table`, and reads the last step's expected embeddings from
      `query.memory`.
    - "reflect": it was trained to predict the mask at a wrong token.
    - "edit": `edits(query, last)` gives the logits and two more, to expand and to delete a mask.
    - "posterior": under uniform noise, it counts a position's own token as evidence.
    - "cache": it reads `query.cache`. `encode(query, at)` is its pass over clean tokens, and gives
      the logits of the slots `at` [B, W], or of all for None, and the `Cache` of all.
    - "blocks": with "cache". A block of `block_size` positions sees only itself and, through the
      cache, what precedes it within `window` positions. Blocks count from a query's first slot.
    - "next_token": with "blocks". `encode` is causal, and its logits are those of the next token.
      `first_logits` [V] are those of a row's first.

    A large model should also split its call in two: `hidden_states(query, last)` [B, W, ...], and
    `unembed(hidden)`, which gives the logits of any rows and slots of those. The loop then makes
    only the logits that it needs, a few rows at a time. `unembed_edits` does the same for `edits`.
    If its batch is split over devices, `batch_shards` says over how many.
    """

    @property
    def mask_id(self) -> int: ...

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        """Raw logits of the last `last` slots, the mask class included. Slot i describes slot i."""


def abilities(denoiser: Denoiser) -> frozenset[str]:
    return frozenset(getattr(denoiser, "abilities", ()))


def noise(denoiser: Denoiser) -> str:
    return getattr(denoiser, "noise", "mask")


def splits(denoiser: Any) -> bool:
    """Whether its own class has `hidden_states` and `unembed`: a wrapper's must not be skipped."""
    return hasattr(type(denoiser), "hidden_states") and hasattr(type(denoiser), "unembed")


def hidden_states(denoiser: Any, query: Query, last: int) -> Float[Array, "B W *D"]:
    """What `unembed` makes logits of. For a model that does not split its call, the logits."""
    return denoiser.hidden_states(query, last) if splits(denoiser) else denoiser(query, last)


def unembed(denoiser: Any, hidden: Float[Array, "B W *D"]) -> Float[Array, "B W V"]:
    return denoiser.unembed(hidden) if splits(denoiser) else hidden


def batch_shards(denoiser: Denoiser) -> int:
    return getattr(denoiser, "batch_shards", 1)


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """A denoiser that is another in all that it does not define."""

    denoiser: Any

    @property
    def mask_id(self) -> int:
        return self.denoiser.mask_id

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("denoiser"), name)


@dataclasses.dataclass(frozen=True)
class Routed(Wrapper):
    """Its calls go through `route`, which shows it the rest of the row."""

    route: Callable[[Query, int], Float[Array, "B W *D"]]
    gives_logits: bool  # Or else hidden states.

    def hidden_states(self, query: Query, last: int) -> Float[Array, "B W *D"]:
        return self.route(query, last)

    def unembed(self, hidden: Float[Array, "B W *D"]) -> Float[Array, "B W V"]:
        return hidden if self.gives_logits else unembed(self.denoiser, hidden)
