"""A running batch that rows join and leave, and the compiled programs that advance it.

This is the refilling of `mdlm.sampling.refill`, but the host makes each exchange, since it cannot
know the next rows in advance. A batch also doubles and halves, so few rows cost few rows' time.
"""

import functools
import hashlib
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mdlm.core.errors import explained, out_of_memory
from mdlm.inference.running import placed
from mdlm.sampling.loop import Job
from mdlm.sampling.program import LoopState
from mdlm.sampling.refill import rows_at, with_row
from mdlm.serving.completion import Completion

_rows_at, _with_row = jax.jit(rows_at), jax.jit(with_row, donate_argnames="rows")


def _shapes(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(np.shape, leaves))


def variant(job: Job) -> Hashable:
    """Returns all that decides a job's programs, apart from its lengths."""
    return _shapes((job.sampler, job.stops))


def signature(job: Job) -> Hashable:
    """Returns a value that is equal for jobs that can share compiled programs."""
    return variant(job), _shapes((job.canvas, job.requests)), job.most_editable


def batch_key(job: Job) -> Hashable:
    """Returns a value that is equal for jobs that can share a batch."""
    shared = jax.tree.leaves((job.sampler, job.stops, job.banned))
    return signature(job), hashlib.sha256(
        b"".join(np.asarray(x).tobytes() for x in shared)
    ).digest()


def _leaves(job: Job) -> list[Any]:
    return [jnp.asarray(x) for x in jax.tree.leaves(job.program())]


class Programs:
    """The functions of one `signature`, which `compiler` prepares for each batch size on demand.

    They take the `Program` as a list of arrays, since flattening a model takes longer than a call.
    """

    def __init__(self, example: Completion, compiler: Executor) -> None:
        job, self.grows = example.job, example.decoder.refills(rows=2)
        self._example, self._compiler, self._sizes = job, compiler, dict[int, Future]()
        unflatten = functools.partial(jax.tree.unflatten, jax.tree.structure(job.program()))

        def begin(leaves: list[Any], *row: Any) -> Any:
            state = (program := unflatten(leaves)).begin(*row)
            return state, state.counters.done, program.finish(state)

        def advance(leaves: list[Any], before: LoopState) -> Any:
            state = (program := unflatten(leaves)).advance(before)
            final = program.finalized(before, state)
            return state, state.counters.done, program.finish(state), final

        self._begin, self.advance = jax.jit(begin), jax.jit(advance, donate_argnames="before")

    def begin(self, leaves: list[Any], job: Job) -> Any:
        job = placed(job)
        return self._begin(leaves, job.canvas, job.requests)

    def prepared(self, size: int) -> Future:
        """Returns a future that is done once batches of this size run without compiling."""
        if size not in self._sizes:
            self._sizes[size] = self._compiler.submit(self._rehearse, size)
        return self._sizes[size]

    def _rehearse(self, size: int) -> None:
        leaves, canvas = _leaves(self._example), self._example.canvas
        empty = canvas._replace(present=canvas.present & False, editable=canvas.editable & False)
        with (
            explained("this sampler cannot run", "change its settings", TypeError, ValueError),
            out_of_memory("lower max_tokens, or the server's --batch_size"),
        ):
            state = row = self.begin(leaves, self._example._replace(canvas=empty))[0]
            if size > 1:
                half = _resized(row, [0], size // 2)
                state = _with_row(_resized(half, [0], size), np.int32(0), row)
                _resized(state, [0], size // 2)
            jax.block_until_ready(self.advance(leaves, state))


def _resized(state: LoopState, places: Sequence[int], size: int) -> LoopState:
    """Moves those rows to the front of a batch of `size`. Copies of them fill the other places."""
    return _rows_at(state, np.resize(np.array(places, np.int32), size))


class Batch:
    """The rows of one `batch_key`. A place without a completion is computed, and ignored."""

    def __init__(self, job: Job, programs: Programs) -> None:
        self.key, self._programs, self._leaves = batch_key(job), programs, _leaves(job)
        self._places: list[Completion | None] = []
        self._state: Any = None

    @property
    def completions(self) -> list[Completion]:
        return [each for each in self._places if each]

    def has_room(self) -> bool:
        """If it is full, this starts compiling the next size, for the rows that come later."""
        if None in self._places or not self._places:
            return True
        if not self._programs.grows:
            return False
        larger = self._programs.prepared(2 * len(self._places))
        return larger.done() and not larger.exception()

    def admit(self, completion: Completion) -> None:
        row, done, result = self._programs.begin(self._leaves, completion.job)
        if np.asarray(done)[0]:
            completion.finish(jax.device_get(result), 0)
        elif not self.completions:
            self._state, self._places = row, [completion]
        else:
            if None not in self._places:
                self._resize(2 * len(self._places))
            place = self._places.index(None)
            self._state = _with_row(self._state, np.int32(place), row)
            self._places[place] = completion

    def advance(self) -> None:
        """Decodes a step or a block, and frees the places of the rows that have ended."""
        self._places = [x if x and not x.cancelled else None for x in self._places]
        if not self.completions:
            return
        while 2 * len(self.completions) <= len(self._places):
            self._resize(len(self._places) // 2)
        self._state, done, result, final = self._programs.advance(self._leaves, self._state)
        done, tokens, fresh = map(np.asarray, (done, *final))
        for place, completion in enumerate(self._places):
            if completion and not done[place]:  # The last tokens may run past a stop.
                completion.add(tokens[place][fresh[place]].tolist())
            if completion and (done[place] or completion.stopped):
                completion.finish(jax.device_get(result), place)
                self._places[place] = None

    def _resize(self, size: int) -> None:
        places = [place for place, completion in enumerate(self._places) if completion]
        self._state = _resized(self._state, places, size)
        self._places = [*self.completions, *[None] * (size - len(places))]
