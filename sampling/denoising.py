"""The denoising loop over one canvas, which is either whole rows or a single block."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .calls import Canvas, ModelOutputs, call_model
from .chunks import map_rows
from .denoiser import (
    Denoiser,
    HistoryDenoiser,
    abilities,
    batch_shards,
    table,
    unembed,
)
from .draw import log_probabilities
from .focus import Focus
from .record import DecodingRecord
from .requests import Requests
from .results import Counters, Decoded, FinalTokens, Frame, Result
from .rows import Rows
from .rule import pick
from .sampler import Sampler
from .step import Decision, RowContext, RowState, RowStepper, select
from .stops import Stops
from .top import argmax


class DenoisingState(NamedTuple):
    rows: RowState
    memory: Float[Array, "B L D"] | None  # The model's history or self-conditioning input.
    record: DecodingRecord

    @property
    def requests(self) -> Requests:
        return self.rows.request

    @property
    def counters(self) -> Counters:
        rows = self.rows
        return Counters(rows.passes, rows.positions, rows.capped, rows.done)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class StaticBounds:
    """Compile-time bounds that make arrays smaller."""

    editable: int | None = None  # The most editable positions in a row. It saves shadow slots.
    block_slots: int = 0  # If the rules see only their blocks, the most slots in one.


class Byproducts(NamedTuple):
    """Values besides the decision that a step keeps from its prediction for the focused slots."""

    confidence: Float[Array, "B S"]
    log_prob: Float[Array, "B S"]  # Of the tokens that the step leaves.
    expected: Float[Array, "B S D"] | None  # The mean embedding, for self-conditioning.
    log_probs: Float[Array, "B S V"] | None  # For a record that needs them.


class Denoising(NamedTuple):
    """The denoising loop. Each row has its own block, counters and states, and stops when done."""

    denoiser: Denoiser
    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]  # Includes the mask.
    limit: StaticBounds

    @property
    def stepper(self) -> RowStepper:
        denoiser = self.denoiser
        embeddings = table(denoiser) if "embeddings" in self.sampler.needs else None
        of_model = denoiser.mask_id, abilities(denoiser), embeddings
        return RowStepper(self.sampler, self.stops, self.banned, *of_model, self.limit.block_slots)

    def each_row(self, method: Callable[..., Any], rows: RowState, *others: Any) -> Any:
        """Maps a method of `RowStepper` over the rows, each with its own settings."""

        def call(row: RowState, *others: Any) -> Any:
            return method(self.stepper.for_row(row.request), row, *others)

        return jax.vmap(call)(rows, *others)

    def begin(
        self, canvas: Canvas, requests: Requests, row_context: RowContext | None = None
    ) -> DenoisingState:
        if row_context is None:
            rows, steps = (
                Rows.of(canvas, requests),
                self.sampler.overridden(requests.settings).steps,
            )
            row_context = rows.around(rows.window, canvas.tokens[:, :0], rows.allotted + steps)
        remembers = abilities(self.denoiser) & {"history", "self_conditioning"}
        memory = jnp.zeros_like(table(self.denoiser)[canvas.tokens]) if remembers else None
        begin = jax.vmap(lambda *row: self.stepper.for_row(row[-1]).begin(*row))
        record = DecodingRecord.empty(canvas.editable.shape)
        return DenoisingState(begin(canvas, row_context, requests), memory, record)

    def step(self, carry: DenoisingState) -> tuple[DenoisingState, Float[Array, "B W"]]:
        """Runs one step. Returns the new state and the confidence of each proposal."""
        (before, memory, record), stepper, denoiser = carry, self.stepper, self.denoiser
        window = before.changes.shape[1]
        rows, shown, probes = self.each_row(RowStepper.ask, before)
        shadows = self.sampler.shadowing, *self._shadow_slots(rows.canvas)
        answers = call_model(denoiser, rows.canvas, memory, shown, probes, *shadows)
        focus = self.each_row(RowStepper.focus, rows)
        decision, byproducts = self._decide(rows, focus, answers, record.log_probs is not None)
        rows = self.each_row(RowStepper.advance, rows, decision, self._greedy(rows, answers))
        rows = rows._replace(
            passes=rows.passes + answers.passes, positions=rows.positions + answers.positions
        )
        if "history" in stepper.abilities:
            assert memory is not None
            memory = cast(HistoryDenoiser, denoiser).remember(memory, before.canvas.tokens)
        elif memory is not None and byproducts.expected is not None:
            expected = byproducts.expected * rows.canvas.editable[..., None]
            memory = memory.at[:, -window:].set(expected.astype(memory.dtype))
        rows = jax.vmap(select)(before.done, before, rows)
        spread = jax.vmap(lambda focus, values: focus.spread(values, window, jnp.nan))
        old, new = (each.canvas.tokens[:, -window:] for each in (before, rows))
        step = jnp.broadcast_to(before.step[:, None], new.shape)
        now = step, spread(focus, byproducts.log_prob), answers.hidden, byproducts.log_probs
        record = record.noting((new != old) & (new != denoiser.mask_id), DecodingRecord(*now))
        return DenoisingState(rows, memory, record), spread(focus, byproducts.confidence)

    def _shadow_slots(self, canvas: Canvas) -> tuple[int, Int[Array, " B"]]:
        """Returns the number of shadow slots, and how many of them each row is charged for."""
        window, editable = canvas.editable.shape[1], canvas.editable.sum(axis=1)
        slots = min(self.limit.editable or window, window)
        if not self.limit.block_slots:
            return slots, editable
        slots = min(slots, self.limit.block_slots * self.sampler.block_span)
        return slots, jnp.minimum(editable, self.sampler.block_size)

    def _decide(
        self, rows: RowState, focus: Focus, answers: ModelOutputs, keeps_log_probs: bool
    ) -> tuple[Decision, Byproducts]:
        """Computes the logits of the slots in focus and runs the rules on them, in chunks."""
        denoiser, conditions = self.denoiser, "self_conditioning" in self.stepper.abilities

        def decide(chunk: tuple[RowState, Any]) -> tuple[Decision, Byproducts]:
            logits, probed = jax.tree.map(lambda x: unembed(denoiser, x), chunk[1])
            decision, prediction = self.each_row(RowStepper.decide, chunk[0], logits, probed)
            return decision, Byproducts(
                confidence=jax.vmap(lambda each: each.confidence)(prediction),
                log_prob=jax.vmap(pick)(prediction.log_probs, decision.tokens),
                expected=jnp.exp(prediction.log_probs) @ table(denoiser) if conditions else None,
                log_probs=prediction.log_probs if keeps_log_probs else None,
            )

        hidden = jax.tree.map(
            lambda x: jax.vmap(Focus.take)(focus, x), (answers.hidden, answers.probed)
        )
        slots = sum(x.shape[1] for x in jax.tree.leaves(hidden))
        return map_rows(decide, (rows, hidden), slots * self.banned.size, batch_shards(denoiser))

    def _greedy(self, rows: RowState, answers: ModelOutputs) -> Int[Array, "B W"] | None:
        """Returns the argmax over the whole window, which only a row at the step cap needs."""
        if not self.limit.block_slots:
            return None

        def likeliest(hidden: Float[Array, "B W *D"]) -> Int[Array, "B W"]:
            logits = unembed(self.denoiser, hidden)
            return argmax(jax.vmap(log_probabilities, (0, None))(logits, self.banned))

        filling = self.each_row(lambda stepper, row: stepper.view(row).filling, rows) & ~rows.done
        size, shards = rows.changes.shape[1] * self.banned.size, batch_shards(self.denoiser)
        return jax.lax.cond(
            filling.any(),
            lambda: map_rows(likeliest, answers.hidden, size, shards),
            lambda: jnp.zeros_like(rows.changes),
        )

    def advance(self, carry: DenoisingState) -> DenoisingState:
        return self.step(carry)[0]

    def finish(self, carry: DenoisingState) -> Result:
        tokens, _, editable = carry.rows.canvas
        window = tokens[:, -editable.shape[1] :]
        decoded = Decoded.of(window, editable, carry.counters, self.stops, carry.requests)
        return Result(decoded.costing(self.sampler.calls), carry.record)

    def finalized(self, before: DenoisingState, after: DenoisingState) -> FinalTokens:
        """Returns the new tokens that no mask precedes, unless a rule may still revise them."""
        editable = after.rows.canvas.editable
        old, new = (x.rows.canvas.tokens[:, -editable.shape[1] :] for x in (before, after))
        waited, waits = (
            jnp.cumsum(editable & (x == self.denoiser.mask_id), axis=1) > 0 for x in (old, new)
        )
        return FinalTokens(new, editable & waited & ~waits & (not self.sampler.revises))

    def frames(self, carry: DenoisingState) -> Iterator[Frame]:
        while not carry.rows.done.all():
            carry, frame = self._frame(carry)
            yield frame

    @jax.jit
    def _frame(self, carry: DenoisingState) -> tuple[DenoisingState, Frame]:
        carry, confidence = self.step(carry)
        anchored = self.each_row(RowStepper.anchored, carry.rows)
        return carry, Frame(self.finish(carry).decoded, confidence, anchored)
