"""The decoding loop of the `edit` rule, which can insert and delete masks.

A free gap is a span to fill whose length the model chooses. It has a fixed run of slots, of which
the first are in use and the rest are padding.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .calls import Canvas
from .chunks import map_rows
from .denoiser import EditingDenoiser, Query, batch_shards
from .draw import log_probabilities
from .record import DecodingRecord
from .requests import Requests
from .results import Counters, Decoded, FinalTokens, Frame, Result
from .rule import pick
from .rules.edit import Edit
from .sampler import Sampler
from .step import select
from .stops import Stops
from .top import argmax


class EditState(NamedTuple):
    canvas: Canvas
    gaps: Int[Array, "*B W"]  # The number of each slot's free gap, or 0 outside them.
    requests: Requests
    expansions: Int[Array, "*B"]
    counters: Counters
    record: DecodingRecord


class Editing(NamedTuple):
    """The edit loop. The model's `edits` appends two logits to the tokens': expand and delete."""

    denoiser: EditingDenoiser
    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]

    @property
    def rule(self) -> Edit:
        return cast(Edit, self.sampler.committer)

    def begin(self, canvas: Canvas, requests: Requests) -> EditState:
        editable, rule = canvas.editable, self.sampler.overridden(requests.settings).committer
        assert isinstance(rule, Edit)
        gaps = jnp.asarray(rule.gaps) if len(rule.gaps) else jnp.zeros_like(editable, jnp.int32)
        slots = jnp.arange(gaps.shape[1])[None]
        starts = jax.lax.cummax(jnp.where(gaps != jnp.roll(gaps, 1, axis=1), slots, 0), axis=1)
        spare = (gaps > 0) & (slots - starts >= jnp.reshape(rule.first_masks, (-1, 1)))
        canvas = canvas._replace(present=canvas.present.at[:, -gaps.shape[1] :].min(~spare))
        zeros, idle = jnp.zeros(len(editable), jnp.int32), ~editable.any(axis=1)
        counters = Counters(zeros, zeros, jnp.zeros_like(idle), idle)
        return EditState(canvas, gaps, requests, zeros, counters, DecodingRecord.empty(gaps.shape))

    def advance(self, draft: EditState) -> EditState:
        tokens, present, editable = draft.canvas
        denoiser, query, width = self.denoiser, Query.of(tokens, present), editable.shape[1]
        in_two = hasattr(denoiser, "unembed_edits")
        outputs = (denoiser.hidden_states if in_two else denoiser.edits)(query, width)

        def step(chunk: tuple[EditState, Array]) -> EditState:
            logits = denoiser.unembed_edits(chunk[1]) if in_two else chunk[1]
            return jax.vmap(self._step_of_row)(chunk[0], logits)

        stepped = map_rows(step, (draft, outputs), width * self.banned.size, batch_shards(denoiser))
        return jax.vmap(select)(draft.counters.done, draft, stepped)

    def _step_of_row(self, draft: EditState, logits: Float[Array, "W _"]) -> EditState:
        sampler = self.sampler.overridden(draft.requests.settings)
        return self._replace(sampler=sampler, stops=self.stops.of_row(draft.requests)).step(
            draft, logits
        )

    def step(self, draft: EditState, logits: Float[Array, "W _"]) -> EditState:
        """Runs one step of one row. At the step cap, all masks take their most likely token."""
        (whole, seen, editable), gaps, counters = draft.canvas, draft.gaps, draft.counters
        width, size, mask_id = editable.size, self.banned.size, self.denoiser.mask_id
        tokens, present = whole[-width:], seen[-width:]
        masks = editable & present & (tokens == mask_id)
        filling = (self.sampler.steps > 0) & (counters.passes >= self.sampler.steps)
        free = (gaps > 0) & ~filling
        roomy = jnp.zeros(width + 1, bool).at[gaps].max(~present)[gaps]
        allowed = jnp.stack(
            [free & roomy & (draft.expansions < self.rule.expansions), free], axis=1
        )
        banned = jnp.concatenate([jnp.tile(self.banned, (width, 1)), ~allowed], axis=1)
        log_probs = jax.vmap(lambda z, out: log_probabilities(z[None], out)[0])(logits, banned)
        entropy = jax.scipy.special.entr(jnp.exp(log_probs)).sum(axis=1)
        at = jnp.where(masks, entropy, jnp.inf).argmin()
        token = self.draw(draft.requests.keys, counters.passes, log_probs[at])
        expands, deletes = (token == size) & ~filling, (token == size + 1) & ~filling
        tokens = tokens.at[at].set(jnp.where(token < size, token, mask_id))
        tokens = jnp.where(filling & masks, argmax(log_probs), tokens)
        now = DecodingRecord(jnp.full(width, counters.passes), pick(log_probs, tokens))
        record = draft.record.noting(masks & (tokens != mask_id), now)
        move = at, expands, deletes, self.rule.sweep
        sources, present = edited(jnp.arange(width), present, gaps, masks, *move)
        tokens, record = jax.tree.map(lambda x: x[sources], (tokens, record))

        masks = editable & present & (tokens == mask_id)
        tokens = jnp.where(editable & ~present, mask_id, tokens)
        stopped = self.stops.reached(tokens, editable & present & (jnp.cumsum(masks) == 0))[-1]
        canvas = Canvas(whole.at[-width:].set(tokens), seen.at[-width:].set(present), editable)
        counters = Counters(
            counters.passes + 1, counters.positions + seen.sum(), filling, stopped | ~masks.any()
        )
        return draft._replace(
            canvas=canvas, expansions=draft.expansions + expands, counters=counters, record=record
        )

    def draw(
        self, key: PRNGKeyArray, step: Int[Array, ""], log_probs: Float[Array, " _"]
    ) -> Int[Array, ""]:
        return self.sampler.draw.sample(jax.random.fold_in(key, step)[None], log_probs[None])[0]

    def finish(self, draft: EditState) -> Result:
        tokens, present, editable = draft.canvas
        window = slice(-editable.shape[1], None)
        filled = editable & present[:, window]
        decoded = Decoded.of(tokens[:, window], filled, draft.counters, self.stops, draft.requests)
        return Result(decoded.costing(self.sampler.calls), draft.record)

    def finalized(self, before: EditState, after: EditState) -> FinalTokens:
        return FinalTokens(after.gaps[:, :0], after.gaps[:, :0] > 0)

    def frames(self, draft: EditState) -> Iterator[Frame]:
        while not draft.counters.done.all():
            draft = jax.jit(Editing.advance)(self, draft)
            decoded = jax.jit(Editing.finish)(self, draft).decoded
            yield Frame(decoded, jnp.full(draft.gaps.shape, jnp.nan), draft.gaps < 0)


def edited(
    tokens: Int[Array, " W"],
    present: Bool[Array, " W"],
    gaps: Int[Array, " W"],
    masks: Bool[Array, " W"],
    at: Int[Array, ""],
    expands: Bool[Array, ""],
    deletes: Bool[Array, ""],
    sweep: Any,
) -> tuple[Int[Array, " W"], Bool[Array, " W"]]:
    """Expands or deletes the mask `at`, and returns the new `tokens` and `present`.

    Each slot of the gap gets a width of 0, 1 or 2, and moves to the running sum of the widths.
    """
    slots, inside = jnp.arange(tokens.size), (gaps == gaps[at]) & (gaps > 0)
    removed = deletes & masks & ((slots == at) | (sweep & (slots > at)))
    widths = inside * (present & ~removed).astype(int) + (expands & (slots == at))
    ends, rank = jnp.cumsum(widths), jnp.cumsum(inside) - 1
    moved = tokens.at[jnp.searchsorted(ends, rank, side="right")].get(mode="clip")
    return jnp.where(inside, moved, tokens), jnp.where(inside, rank < ends[-1], present)
