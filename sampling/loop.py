"""The one sampling loop."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from .calls import Canvas, call_model
from .denoiser import Denoiser, abilities
from .sampler import Sampler
from .step import Progress, Stepper, select
from .stops import Stops


class Decoded(NamedTuple):
    tokens: Int[Array, "B W"]  # Editable slots after a stop repeat the token that completed it.
    kept: Bool[Array, "B W"]  # The editable slots up to and including that token.
    stopped: Bool[Array, " B"]
    capped: Bool[Array, " B"]  # The steps ran out. One extra pass filled any masks left.
    passes: Int[Array, " B"]
    positions: Int[Array, " B"]  # Token positions computed for the row, padding aside.


class Frame(NamedTuple):
    """The rows after one step."""

    decoded: Decoded  # Masks remain until the last frame.
    confidence: Float[Array, "B W"]  # Of the step's proposals.
    anchored: Bool[Array, "B W"]


class _Carry(NamedTuple):
    rows: Progress
    memory: Float[Array, "B L D"] | None  # The model's own.


@jax.jit(static_argnames="most_editable")
def decode(
    denoiser: Denoiser,
    sampler: Sampler,
    canvas: Canvas,
    keys: Key[Array, " B"],
    stops: Stops,
    banned: Bool[Array, " V"],
    most_editable: int | None = None,
) -> Decoded:
    """Fills the canvas, with one key per row. Neither `banned` tokens nor the mask are written.

    Each row keeps its own block, counters and rule states, and is frozen once done, so its result
    does not depend on the rest of the batch. If no row has more than `most_editable` editable
    positions, saying so saves shadow slots.
    """
    program = _Program(denoiser, sampler, stops, banned)
    carry = jax.lax.while_loop(
        lambda carry: ~carry.rows.done.all(),
        lambda carry: program.step(carry, most_editable)[0],
        program.begin(canvas, keys),
    )
    return program.finish(carry)


def frames(
    denoiser: Denoiser,
    sampler: Sampler,
    canvas: Canvas,
    keys: Key[Array, " B"],
    stops: Stops,
    banned: Bool[Array, " V"],
    most_editable: int | None = None,
) -> Iterator[Frame]:
    """The steps of `decode` one at a time, to be watched."""
    program = _Program(denoiser, sampler, stops, banned)
    carry = jax.jit(_Program.begin)(program, canvas, keys)
    while not carry.rows.done.all():
        carry, frame = _next_frame(program, carry, most_editable)
        yield frame


class _Program(NamedTuple):
    denoiser: Any
    sampler: Sampler
    stops: Stops
    banned: Bool[Array, " V"]

    @property
    def stepper(self) -> Stepper:
        mask_id = self.denoiser.mask_id
        table = self.denoiser.table if "embeddings" in self.sampler.needs else None
        return Stepper(self.sampler, self.stops, self.banned.at[mask_id].set(True), mask_id, table)

    def begin(self, canvas: Canvas, keys: Key[Array, " B"]) -> _Carry:
        self.sampler.check(self.denoiser)
        remembers = "history" in abilities(self.denoiser)
        memory = jnp.zeros_like(self.denoiser.table[canvas.tokens]) if remembers else None
        return _Carry(jax.vmap(self.stepper.begin)(canvas, keys), memory)

    def step(self, carry: _Carry, most_editable: int | None) -> tuple[_Carry, Float[Array, "B W"]]:
        (before, memory), stepper = carry, self.stepper
        rows, shown, probes = jax.vmap(stepper.ask)(before)
        shadowing = self.sampler.shadowing
        slots = min(most_editable or rows.changes.shape[1], rows.changes.shape[1])
        answers = call_model(self.denoiser, rows.canvas, memory, shown, probes, shadowing, slots)
        rows, confidence = jax.vmap(stepper.advance)(rows, answers)
        if memory is not None:
            memory = self.denoiser.remember(memory, before.canvas.tokens)
        return _Carry(jax.vmap(select)(before.done, before, rows), memory), confidence

    def finish(self, carry: _Carry) -> Decoded:
        rows = carry.rows
        editable = rows.canvas.editable
        tokens = rows.canvas.tokens[:, -editable.shape[1] :]
        reached = jax.vmap(self.stepper.stop_reached)(tokens, editable) & rows.done[:, None]
        after = editable & (jnp.cumsum(reached, axis=1) > 1)
        last = jnp.take_along_axis(tokens, reached.argmax(axis=1, keepdims=True), axis=1)
        return Decoded(
            tokens=jnp.where(after, last, tokens),
            kept=editable & ~after,
            stopped=reached[:, -1],
            capped=rows.capped,
            passes=rows.passes,
            positions=rows.positions,
        )


@jax.jit(static_argnames="most_editable")
def _next_frame(
    program: _Program, carry: _Carry, most_editable: int | None
) -> tuple[_Carry, Frame]:
    carry, confidence = program.step(carry, most_editable)

    def anchored(progress: Progress) -> Bool[Array, " W"]:
        rules = program.stepper.each_rule(progress, 0)
        return jnp.array([rule.anchored(state, row) for rule, state, row in rules]).any(axis=0)

    return carry, Frame(program.finish(carry), confidence, jax.vmap(anchored)(carry.rows))
