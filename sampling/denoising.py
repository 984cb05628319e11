"""The denoising steps of a canvas that the model sees whole."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from .calls import Canvas, call_model
from .denoiser import abilities
from .record import Record
from .results import Decoded, Frame, News, Tally
from .rows import Rows
from .sampler import Sampler
from .step import Progress, Stepper, Surroundings, select
from .stops import Stops


class Steps(NamedTuple):
    rows: Progress
    memory: Float[Array, "B L D"] | None  # The model's own.
    record: Record | None = None

    @property
    def tally(self) -> Tally:
        rows = self.rows
        return Tally(rows.passes, rows.positions, rows.capped, rows.done)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Limit:
    """The most editable positions in a row, if that is known. It saves shadow slots."""

    editable: int | None = None


class Denoising(NamedTuple):
    """Each row keeps its own block, counters and rule states, and is frozen once done."""

    denoiser: Any
    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]  # The mask too.
    limit: Limit

    @property
    def stepper(self) -> Stepper:
        denoiser = self.denoiser
        table = denoiser.table if "embeddings" in self.sampler.needs else None
        return Stepper(
            self.sampler, self.stops, self.banned, denoiser.mask_id, abilities(denoiser), table
        )

    def begin(
        self, canvas: Canvas, keys: Key[Array, " B"], surroundings: Surroundings | None = None
    ) -> Steps:
        if surroundings is None:
            rows, zeros = Rows.of(canvas, keys), jnp.zeros(len(keys), jnp.int32)
            surroundings = rows.around(
                rows.window, canvas.tokens[:, :0], zeros + self.sampler.steps
            )
        remembers = abilities(self.denoiser) & {"history", "self_conditioning"}
        memory = jnp.zeros_like(self.denoiser.table[canvas.tokens]) if remembers else None
        return Steps(jax.vmap(self.stepper.begin)(canvas, surroundings, keys), memory)

    def step(self, carry: Steps) -> tuple[Steps, Float[Array, "B W"]]:
        """Also gives the confidence of what the step wrote or would write."""
        (before, memory, record), stepper, denoiser = carry, self.stepper, self.denoiser
        window = before.changes.shape[1]
        rows, shown, probes = jax.vmap(stepper.ask)(before)
        shadowing, slots = self.sampler.shadowing, min(self.limit.editable or window, window)
        answers = call_model(denoiser, rows.canvas, memory, shown, probes, shadowing, slots)
        rows, prediction = jax.vmap(stepper.advance)(rows, answers)
        if "history" in stepper.abilities:
            memory = denoiser.remember(memory, before.canvas.tokens)
        elif memory is not None:
            expected = jnp.exp(prediction.log_probs) @ denoiser.table
            memory = memory.at[:, -window:].set(expected * rows.canvas.editable[..., None])
        rows = jax.vmap(select)(before.done, before, rows)
        if record is not None:
            now = rows.canvas.tokens
            written = (now != before.canvas.tokens) & (now != denoiser.mask_id)
            record = record.noting(written, before.step, prediction.log_probs)
        return Steps(rows, memory, record), jax.vmap(lambda each: each.confidence)(prediction)

    def advance(self, carry: Steps) -> Steps:
        return self.step(carry)[0]

    def finish(self, carry: Steps) -> Decoded:
        tokens, _, editable = carry.rows.canvas
        decoded = Decoded.of(tokens[:, -editable.shape[1] :], editable, carry.tally, self.stops)
        return decoded.costing(self.sampler.calls)

    def news(self, before: Steps, after: Steps) -> News:
        """A block that has ended, unless a rule may still go back to it."""
        tokens, _, editable = after.rows.canvas
        ended = (after.rows.block > before.rows.block)[:, None] & (not self.sampler.revises)
        block = jax.vmap(lambda row: self.stepper.view(row).block)(before.rows)
        return News(tokens[:, -editable.shape[1] :], block & ended)

    def frames(self, carry: Steps) -> Iterator[Frame]:
        while not carry.rows.done.all():
            carry, frame = self._frame(carry)
            yield frame

    @jax.jit
    def _frame(self, carry: Steps) -> tuple[Steps, Frame]:
        carry, confidence = self.step(carry)
        anchored = jax.vmap(self.stepper.anchored)(carry.rows)
        return carry, Frame(self.finish(carry), confidence, anchored)
