"""Variable-length infilling for full-sequence models: a mask can stand for any number of tokens.

It follows DreamOn (arXiv 2602.01326), with two changes: a run of masks of any length may merge into
one, where DreamOn merges pairs, and a row may have two gaps (spans to fill in).
"""

import dataclasses
from typing import ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.data.rows import Batch
from mdlm.model.logits import DeferringDenoiser
from mdlm.objectives.base import Configurable, Context
from mdlm.objectives.parts import cross_entropy
from mdlm.sampling import Query
from mdlm.sampling.denoiser import Denoiser


class EditExamples(NamedTuple):
    labels: Int[Array, "*B L"]  # A token, V for expand, or V + 1 for delete.
    present: Bool[Array, "*B L"]
    masked: Bool[Array, "*B L"]
    free: Bool[Array, "*B"]  # Whether the row's gaps may change length.
    documents: Int[Array, "*B L"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Edit(Configurable):
    """The mean cross-entropy at masked positions, with extra classes for expand and delete.

    A fraction `generation` of the rows is masked in the ordinary way, without gaps.
    """

    mask_id: int
    vocab_size: int
    max_gap: int = 32
    generation: float = 0.5
    needs_frozen: ClassVar[bool] = False

    post_trains: ClassVar = True

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        model, fix = config.model, "0: only a full-sequence model sees what follows a gap"
        require(not model.block_size, "model.block_size", fix)
        require(not model.shift, "model.shift", "false, since a gap's spare slots lie in between")

    @classmethod
    def abilities(cls, config: ConfigDict) -> set[str]:
        return {"edit"}

    def corrupt(
        self, key: PRNGKeyArray, batch: Batch, context: Context = Context()
    ) -> EditExamples:
        keys = jax.random.split(key, len(batch.tokens))
        return jax.vmap(self.row)(keys, *jax.tree.map(jnp.asarray, batch))

    def row(
        self,
        key: PRNGKeyArray,
        tokens: Int[Array, " L"],
        present: Bool[Array, " L"],
        targets: Bool[Array, " L"],
        documents: Int[Array, " L"] | None,
    ) -> EditExamples:
        keys, slots = jax.random.split(key, 4), jnp.arange(tokens.size)
        kind, rate, cut, merging, spread = jax.random.uniform(keys[0], (5,))
        free, first = kind >= self.generation, targets.argmax()
        # Crop the row, since texts to infill are shorter than the training length.
        room = jnp.ceil(targets.sum() * jnp.where(free, cut, 1)).astype(int)
        present &= ~free | (slots < first + room)

        # Half of the rows have two gaps, each in its own half of the row.
        place, size, surplus, swollen = jax.random.uniform(keys[1], (4, 2))
        parts = 1 + (spread < 0.5)
        part, used = room // parts, jnp.arange(2) < parts
        size = (size * (jnp.minimum(self.max_gap, part) + 1)).astype(int) * used
        start = first + part * jnp.arange(2) + (place * (part - size + 1)).astype(int)
        stop = start + size
        inside = ((slots[None] >= start[:, None]) & (slots[None] < stop[:, None])).any(axis=0)
        masked = (
            targets & (inside | ~free) & (jax.random.uniform(keys[2], slots.shape) < 1 - rate**2)
        )
        # Half of the rows merge masks.
        joins = jax.random.uniform(keys[3], slots.shape) < 2 * merging - 1
        merged = free & joins & masked & jnp.roll(masked, 1) & (slots > 0)
        labels = jnp.where(jnp.roll(merged, -1), self.vocab_size, tokens)

        # Insert the surplus masks, labeled delete, at the end of their gap.
        extra = jnp.ceil(surplus**2 * (self.max_gap - size)).astype(int)
        extra *= free & used & (swollen < 0.5) & targets.any()
        before = jnp.zeros(slots.size + 1, int).at[stop].add(extra)
        widths = jnp.append(present & ~merged, False)
        ends = jnp.cumsum(before + widths)
        source = jnp.minimum(jnp.searchsorted(ends, slots, side="right"), slots.size)
        present = slots < ends[-1]
        surplus = present & (slots < ends[source] - widths[source])
        source = jnp.minimum(source, slots.size - 1)
        labels = jnp.where(surplus, self.vocab_size + 1, labels[source])
        documents = None if documents is None else documents[source]
        return EditExamples(labels, present, present & (surplus | masked[source]), free, documents)

    def loss(
        self, model: Denoiser, noised: EditExamples
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        labels, present, masked, free, documents = noised
        shown = jnp.where(masked | ~present, self.mask_id, labels)
        query = Query.of(shown, present)._replace(documents=documents)
        classes = jnp.arange(self.vocab_size + 2)[None, None]
        allowed = (classes < self.vocab_size) | free[:, None, None]

        def score(logits: Float[Array, "B n _"], labels: Int[Array, "B n"]) -> Float[Array, "B n"]:
            return cross_entropy(jnp.where(allowed, logits, -jnp.inf), labels, self.mask_id)

        nats = cast(DeferringDenoiser, model).deferred(query, edits=True).map(score, labels)
        return jnp.where(masked, nats, 0).sum(), masked.sum(dtype=jnp.float32)
