"""Entry points that run a sampling loop to its end, block by block, or step by step."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Key

from .calls import Canvas
from .denoiser import Denoiser, Query, hidden_states, splits
from .denoising import DenoisingState
from .program import LoopState, Program
from .record import DecodingRecord
from .requests import Requests
from .results import Decoded, FinalTokens, Frame, Result
from .rows import Rows
from .sampler import Sampler
from .stops import Stops


@jax.jit(static_argnames="most_editable")
def decode(
    denoiser: Denoiser,
    sampler: Sampler,
    canvas: Canvas,
    keys: Key[Array, " B"] | Requests,
    stops: Stops,
    banned: Bool[Array, " V"],
    most_editable: int | None = None,
) -> Decoded:
    """Generates the editable tokens of a batch. A row's result does not depend on the others.

    Args:
        denoiser: The model.
        sampler: The sampling method, from `Sampler.of`.
        canvas: The rows to complete.
        keys: One PRNG key per row, or `Requests` if rows also have settings of their own.
        stops: The stop tokens and strings, from `Stops.build`.
        banned: Marks the tokens that are never generated. The mask is always banned.
        most_editable: An upper bound on the editable positions of any row, which saves shadow
            slots.

    This toy model predicts token i at position i:

    >>> import jax, jax.numpy as jnp
    >>> from mdlm.sampling import Canvas, Sampler, Stops, rules
    >>> @jax.tree_util.register_static
    ... class Counting:
    ...     mask_id = 4
    ...
    ...     def __call__(self, query, last):
    ...         return jax.nn.one_hot(query.positions[:, -last:], 5)
    >>> tokens = jnp.array([[3, 4, 4]])
    >>> canvas = Canvas(tokens, present=jnp.ones((1, 3), bool), editable=tokens == 4)
    >>> keys, banned = jax.random.split(jax.random.key(0), 1), jnp.zeros(5, bool)
    >>> sampler = Sampler.of(rules.named("threshold")())
    >>> decode(Counting(), sampler, canvas, keys, Stops.build(5), banned).tokens.tolist()
    [[3, 1, 2]]
    """
    program = Program.of(denoiser, sampler, stops, banned, most_editable)
    return program.finish(_to_the_end(program, program.begin(canvas, Requests.of(keys)))).decoded


@jax.jit
def complete(program: Program, canvas: Canvas, requests: Requests) -> Result:
    """Decodes one batch to its end."""
    return program.finish(_to_the_end(program, program.begin(canvas, requests)))


def recorded(
    denoiser: Denoiser,
    sampler: Sampler,
    canvas: Canvas,
    keys: Key[Array, " B"],
    stops: Stops,
    banned: Bool[Array, " V"],
    predictions: bool,
) -> Result:
    """Runs `decode`, and also returns a record of the order in which tokens were written.

    With `predictions`, the record also holds the prediction that each token was drawn from. The
    sampler must be one that fills masks, and the canvas must be all window, with no padding.
    """
    shape, record = canvas.tokens.shape, DecodingRecord.empty(canvas.tokens.shape)
    if predictions and (
        sampler.alters_probabilities or sampler.approximate or not splits(denoiser)
    ):
        record = record._replace(log_probs=jnp.zeros((*shape, banned.size)))
    elif predictions:
        query = Query.of(canvas.tokens, canvas.present)
        like = jax.eval_shape(lambda: hidden_states(denoiser, query, shape[1]))
        record = record._replace(hidden=jnp.zeros_like(like))
    program = Program.of(denoiser, sampler, stops, banned, whole=record.log_probs is not None)
    first = cast(Rows | DenoisingState, program.begin(canvas, Requests.of(keys)))
    return program.finish(_to_the_end(program, first._replace(record=record)))


class Job(NamedTuple):
    """The arguments of `decode`."""

    denoiser: Denoiser
    sampler: Sampler
    canvas: Canvas
    requests: Requests
    stops: Stops
    banned: Bool[Array, " V"]
    most_editable: int | None = None

    def program(self) -> Program:
        return Program.of(self.denoiser, self.sampler, self.stops, self.banned, self.most_editable)


def stream(job: Job, call: Callable[..., Any] = operator.call) -> Iterator[FinalTokens | Result]:
    """Decodes continuations, yielding tokens as they become final and then the `Result`.

    The tokens of the last advance appear only in the result, since they may run past a stop.
    `call(function, *arguments)` runs each jitted function.
    """
    program = job.program()
    carry = call(begin, program, job.canvas, Requests.of(job.requests))
    done = carry.counters.done.all()
    while not done:
        carry, final, done = call(_advance, program, carry)
        if not done:
            yield final
    yield call(_finish, program, carry)


def frames(job: Job) -> Iterator[Frame]:
    """Yields a `Frame` after each step of `decode`, for visualisation."""
    program = job.program()
    return program.frames(begin(program, job.canvas, Requests.of(job.requests)))


begin, _finish = jax.jit(Program.begin), jax.jit(Program.finish)


def _to_the_end(program: Program, carry: LoopState) -> LoopState:
    return jax.lax.while_loop(lambda carry: ~carry.counters.done.all(), program.advance, carry)


@jax.jit(donate_argnames="carry")
def _advance(program: Program, carry: LoopState) -> tuple[LoopState, FinalTokens, Bool[Array, ""]]:
    advanced = program.advance(carry)
    return advanced, program.finalized(carry, advanced), advanced.counters.done.all()
