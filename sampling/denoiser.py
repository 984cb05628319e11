"""The `Denoiser` protocol, which is the interface between the sampling loop and a model.

A row is one sequence of a batch, and a slot is an index into its arrays. A slot may hold padding,
so it can differ from the token's position. Shapes throughout the code use these letters: B rows, L
slots of a row, W slots of its window (the last W, which hold everything editable), S slots of a
cache, V tokens in the vocabulary, and D the model width.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .cache import Cache
from .ngrams import Match


class Shadows(NamedTuple):
    """Shadow slots: extra masks at the positions of real slots, which no real slot attends to.

    A shadow does not see its twin, the real slot at its position, so it predicts that token afresh.
    """

    slots: Bool[Array, "B L"]
    see: Bool[Array, "B L"]  # The slots that shadows attend to, except for each one's twin.


class Query(NamedTuple):
    """The input of one model call.

    `tokens`, `positions` and `present` are always set. A model receives an optional field only if
    it declares the matching ability (see `Denoiser`).
    """

    tokens: Int[Array, "B L"]
    positions: Int[Array, "B L"]
    present: Bool[Array, "B L"]  # The slots that real slots attend to: not padding or shadows.
    embeddings: Float[Array, "B L D"] | None = None  # Used in place of the tokens' embeddings.
    shadows: Shadows | None = None
    memory: Float[Array, "B L D"] | None = None  # Model state from earlier steps. Zeros are empty.
    cache: Cache | None = None  # The keys and values of the row's other tokens.
    # These are used only in training, where a cache has the same slots as the query.
    documents: Int[Array, "B L"] | None = None  # A slot attends only within its document id.
    lookahead: Int[Array, "B 1"] | None = None  # How far to its right a slot may attend.
    # In a causal pass, the slots that come after all others, though they keep their positions.
    deferred: Bool[Array, "B L"] | None = None

    @classmethod
    def of(cls, tokens: Int[Array, "B L"], present: Bool[Array, "B L"]) -> "Query":
        """Builds a query whose positions skip padding, as both training and sampling do."""
        return cls(tokens, jnp.maximum(jnp.cumsum(present, axis=-1) - 1, 0), present)

    @property
    def starts(self) -> Bool[Array, "B L"]:
        """The slots that begin a row or a document."""
        starts = self.positions == 0
        if self.documents is None:
            return starts
        return starts | (self.documents != jnp.roll(self.documents, 1, axis=1))

    def followed_by(self, other: "Query", denoiser: "Denoiser") -> "Query":
        """Concatenates two queries. A field that only one has gets neutral values in the other."""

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
            embeddings=join("embeddings", lambda q, _: table(denoiser)[q.tokens]),
            shadows=join("shadows", lambda q, _: Shadows(jnp.zeros_like(q.present), q.present)),
            memory=join("memory", lambda q, like: jnp.zeros((*q.tokens.shape, like.shape[2]))),
            cache=self.cache or other.cache,
        )

    def attention_mask(self) -> Bool[Array, "B #L L"]:
        """Returns whether each slot (axis 1) attends to each other slot (axis 2)."""
        if self.shadows is None:
            return self.present[:, None]
        twin = (self.positions[:, :, None] == self.positions[:, None]) & self.present[:, None]
        by_shadow = self.shadows.see[:, None] & ~twin
        return jnp.where(self.shadows.slots[..., None], by_shadow, self.present[:, None])


@runtime_checkable
class Denoiser(Protocol):
    """A model that predicts clean tokens. It is a pytree, so new weights do not recompile.

    Only `mask_id` and `__call__` are required. A `noise` attribute may name the noise that the
    model was trained to remove: "mask" (the default), "uniform" or "none". An `abilities` attribute
    may list its optional features, as a set of these:

    - "embeddings": it has a `table` [V, D] of input embeddings, and reads `query.embeddings`.
    - "shadows": it attends according to `query.attention_mask()`.
    - "history": it has a `table` and reads `query.memory`, and `remember(memory, tokens)` returns
      the memory for the next step.
    - "self_conditioning": it has a `table`, and reads the previous step's expected embeddings from
      `query.memory`.
    - "reflect": it was trained to predict the mask at a wrong token.
    - "edit": `edits(query, last)` returns the logits and two more, to expand and to delete a mask.
    - "posterior": under uniform noise, it counts a position's own token as evidence.
    - "cache": it reads `query.cache`. `encode(query, at)` is its pass over clean tokens. It returns
      the logits of the slots `at` [B, W], or of all slots for None, and the `Cache` of all slots.
    - "blocks" (needs "cache"): a block of `block_size` positions sees only itself and, through the
      cache, what precedes it within `window` positions. Blocks count from a query's first slot.
    - "next_token" (needs "blocks"): `encode` is causal, and its logits predict the next token.
      `first_logits` [V] predicts the first token of a row.
    - "reordering" (needs "next_token"): `encode` reads `query.deferred`, and a deferred mask
      predicts its own position.
    - "drafter" (needs "next_token"): its `drafts` are a `Drafts`, which reads `encode`'s cache.

    A large model should also split its call into `hidden_states(query, last)` [B, W, ...] and
    `unembed(hidden)`, which returns the logits for any rows and slots of those states. The loop
    then computes only the logits that it needs, a few rows at a time. `unembed_edits` does the same
    for `edits`. If the batch is sharded over devices, `batch_shards` gives their number.
    """

    @property
    def mask_id(self) -> int: ...

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        """Returns the raw logits of the last `last` slots, mask included. They are not shifted."""


# The members that each ability adds, for the type checker. Code casts to one of these once
# `Sampler.check` or `abilities` has shown that the model has the ability.


class EmbeddingDenoiser(Denoiser, Protocol):
    @property
    def table(self) -> Float[Array, "V D"]: ...


class HistoryDenoiser(EmbeddingDenoiser, Protocol):
    def remember(self, memory: Array, tokens: Array) -> Float[Array, "B L D"]: ...


class CachingDenoiser(Denoiser, Protocol):
    def encode(self, query: Query, at: Array | None) -> tuple[Float[Array, "B W V"], Cache]: ...


class BlockDenoiser(CachingDenoiser, Protocol):
    @property
    def block_size(self) -> int: ...
    @property
    def window(self) -> int: ...


class NextTokenDenoiser(BlockDenoiser, Protocol):
    @property
    def first_logits(self) -> Float[Array, " V"]: ...


@runtime_checkable
class Drafts(Protocol):
    """A small model that drafts the n tokens after a lead, which is the last final token."""

    @property
    def length(self) -> int: ...

    def hidden_states(self, leads: Query) -> Float[Array, "B L n D"]:
        """Returns a state for each draft after each slot of `leads`, all from one pass."""

    def unembed(self, hidden: Array) -> Float[Array, "B L k _"]:
        """Returns the part of the logits that does not depend on the earlier drafts."""

    def predict(
        self, hidden: Array, unembedded: Array, previous: Array, match: Match
    ) -> tuple[Int[Array, "B L C"], Float[Array, "B L k C"]]:
        """Returns C candidates for each of L positions, and their logits from each of k states.

        `previous` [B, L] is the token before the position, and `match` is its n-gram lookup.
        """


class DraftingDenoiser(NextTokenDenoiser, Protocol):
    @property
    def drafts(self) -> Drafts: ...


class SplitDenoiser(Denoiser, Protocol):
    def hidden_states(self, query: Query, last: int) -> Float[Array, "B W *D"]: ...
    def unembed(self, hidden: Array) -> Float[Array, "B W V"]: ...


class EditingDenoiser(SplitDenoiser, Protocol):
    """It needs either `edits`, or `hidden_states` and `unembed_edits`."""

    def edits(self, query: Query, last: int) -> Float[Array, "B W _"]: ...
    def unembed_edits(self, hidden: Array) -> Float[Array, "B W _"]: ...


def table(denoiser: Denoiser) -> Float[Array, "V D"]:
    """Returns the input embeddings of a model that has them."""
    return cast(EmbeddingDenoiser, denoiser).table


def abilities(denoiser: Denoiser) -> frozenset[str]:
    return frozenset(getattr(denoiser, "abilities", ()))


def noise(denoiser: Denoiser) -> str:
    return getattr(denoiser, "noise", "mask")


def splits(denoiser: Denoiser) -> bool:
    """Returns whether the class itself has `hidden_states` and `unembed`.

    Methods that a wrapper only forwards do not count, since calling them would bypass the wrapper.
    """
    return hasattr(type(denoiser), "hidden_states") and hasattr(type(denoiser), "unembed")


def hidden_states(denoiser: Denoiser, query: Query, last: int) -> Float[Array, "B W *D"]:
    """Returns the input of `unembed`, which is the logits if the model does not split its call."""
    call = cast(SplitDenoiser, denoiser).hidden_states if splits(denoiser) else denoiser
    return call(query, last)


def unembed(denoiser: Denoiser, hidden: Float[Array, "B W *D"]) -> Float[Array, "B W V"]:
    return cast(SplitDenoiser, denoiser).unembed(hidden) if splits(denoiser) else hidden


def batch_shards(denoiser: Denoiser) -> int:
    return getattr(denoiser, "batch_shards", 1)


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """Base class of denoisers that forward every attribute they lack to an inner denoiser."""

    denoiser: Denoiser

    @property
    def mask_id(self) -> int:
        return self.denoiser.mask_id

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("denoiser"), name)


@dataclasses.dataclass(frozen=True)
class Routed(Wrapper):
    """A denoiser whose calls go through `route`, which supplies the rest of the row as context."""

    route: Callable[[Query, int], Float[Array, "B W *D"]]
    gives_logits: bool  # Whether `route` returns logits, and not hidden states.

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        return self.unembed(self.route(query, last))

    def hidden_states(self, query: Query, last: int) -> Float[Array, "B W *D"]:
        return self.route(query, last)

    def unembed(self, hidden: Float[Array, "B W *D"]) -> Float[Array, "B W V"]:
        return hidden if self.gives_logits else unembed(self.denoiser, hidden)
