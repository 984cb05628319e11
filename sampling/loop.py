"""The one sampling loop, run to its end, block by block, or step by step.

A program begins a carry, advances it until every row is done, and finishes it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Key

from .blocks import Blockwise
from .calls import Canvas
from .causal import Causal
from .denoiser import Denoiser, Query, abilities, hidden_states, splits
from .denoising import Denoising, StaticBounds
from .editing import Editing
from .record import DecodingRecord
from .results import Decoded, FinalTokens, Frame
from .sampler import Sampler
from .stops import Stops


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

    A row's result does not depend on the rest of the batch. If no row has more than
    `most_editable` editable positions, saying so saves shadow slots.
    """
    program = _program(denoiser, sampler, stops, banned, most_editable)
    return program.finish(_to_the_end(program, program.begin(canvas, keys)))


def recorded(
    denoiser: Denoiser,
    sampler: Sampler,
    canvas: Canvas,
    keys: Key[Array, " B"],
    stops: Stops,
    banned: Bool[Array, " V"],
    predictions: bool,
) -> tuple[Decoded, DecodingRecord]:
    """`decode` by a sampler that fills masks, of a canvas that is all window and has no padding.

    The record holds the order of writing, and with `predictions` what each token was drawn from.
    """
    shape, record = canvas.tokens.shape, DecodingRecord(jnp.full(canvas.tokens.shape, -1))
    if predictions and (
        sampler.alters_probabilities or sampler.approximate or not splits(denoiser)
    ):
        record = record._replace(log_probs=jnp.zeros((*shape, banned.size)))
    elif predictions:
        query = Query.of(canvas.tokens, canvas.present)
        like = jax.eval_shape(lambda: hidden_states(denoiser, query, shape[1]))
        record = record._replace(hidden=jnp.zeros_like(like))
    program = _program(denoiser, sampler, stops, banned, whole=record.log_probs is not None)
    carry = _to_the_end(program, program.begin(canvas, keys)._replace(record=record))
    return program.finish(carry), carry.record


class Job(NamedTuple):
    """The arguments of `decode`."""

    denoiser: Denoiser
    sampler: Sampler
    canvas: Canvas
    keys: Key[Array, " B"]
    stops: Stops
    banned: Bool[Array, " V"]
    most_editable: int | None = None

    def program(self) -> Any:
        return _program(self.denoiser, self.sampler, self.stops, self.banned, self.most_editable)


def stream(job: Job) -> Iterator[FinalTokens | Decoded]:
    """`decode` of continuations as it goes: the tokens that become final, and then the result.

    Tokens of the advance that ends the last row are in the result alone, as they may pass a stop.
    """
    program = job.program()
    carry = begin(program, job.canvas, job.keys)
    done = carry.counters.done.all()
    while not done:
        carry, final, done = _advance(program, carry)
        if not done:
            yield final
    yield jax.jit(type(program).finish)(program, carry)


def frames(job: Job) -> Iterator[Frame]:
    """The steps of `decode` one at a time, to be watched."""
    program = job.program()
    return program.frames(begin(program, job.canvas, job.keys))


@jax.jit
def begin(program: Any, canvas: Canvas, keys: Key[Array, " B"]) -> Any:
    return program.begin(canvas, keys)


def _program(
    denoiser: Denoiser,
    sampler: Sampler,
    stops: Stops,
    banned: Bool[Array, " V"],
    most_editable: int | None = None,
    whole: bool = False,
) -> Any:
    """With `whole`, every step predicts the whole window, even if the rules read just a block."""
    sampler.check(denoiser)
    for rule in sampler.rules:
        denoiser = rule.wrap(denoiser)
    parts = denoiser, sampler, stops, banned.at[denoiser.mask_id].set(True)
    if loop := sampler.committer.loop:
        return {"causal": Causal, "editing": Editing}[loop](*parts)
    if sampler.approximate or "blocks" in abilities(denoiser):
        return Blockwise(Denoising(*parts, StaticBounds(most_editable)))
    whole |= "self_conditioning" in abilities(denoiser)
    return Denoising(*parts, StaticBounds(most_editable, 0 if whole else sampler.block_slots))


def _to_the_end(program: Any, carry: Any) -> Any:
    return jax.lax.while_loop(lambda carry: ~carry.counters.done.all(), program.advance, carry)


@jax.jit(donate_argnames="carry")
def _advance(program: Any, carry: Any) -> tuple[Any, FinalTokens, Bool[Array, ""]]:
    advanced = program.advance(carry)
    return advanced, program.finalized(carry, advanced), advanced.counters.done.all()
