"""Runs a series of batches, and keeps the time of compiling apart."""

import collections
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mdlm.parallel.placement import gathered
from mdlm.sampling import Decoded, decode
from mdlm.sampling.loop import Job, begin
from mdlm.sampling.refill import exchange


class Timed(NamedTuple):
    decoded: Decoded
    seconds: float
    compile_seconds: float


def run(jobs: Iterable[Job], refill: bool) -> Iterator[Timed]:
    """The result of each job, in order. Neighbours of one shape share a compiled program.

    With `refill` they share a batch too, so they may differ only in their canvas and keys.
    """
    for _, group in itertools.groupby(jobs, _shapes):
        first, clock = [*itertools.islice(group, 2)], _Clock()
        runner = _refilled if refill and len(first) > 1 else _one_by_one
        for decoded in runner(itertools.chain(first, group), clock):
            yield Timed(decoded, *clock.read())
            clock.restart()


def _shapes(job: Job) -> Any:
    leaves, structure = jax.tree.flatten((job.sampler, job.canvas))
    return structure, [np.shape(x) for x in leaves]


class _Clock:
    def __init__(self) -> None:
        self._programs: dict[Any, Any] = {}
        self.restart()

    def compiled(self, function: Any, *arguments: Any) -> Any:
        if function not in self._programs:
            began = time.perf_counter()
            self._programs[function] = function.lower(*arguments).compile()  # JAX keeps it too.
            self._compiling += time.perf_counter() - began
        return self._programs[function]

    def call(self, function: Any, *arguments: Any) -> Any:
        return self.compiled(function, *arguments)(*arguments)

    def restart(self) -> None:
        self._began, self._compiling = time.perf_counter(), 0.0

    def read(self) -> tuple[float, float]:
        return time.perf_counter() - self._began - self._compiling, self._compiling


def _one_by_one(jobs: Iterator[Job], clock: _Clock) -> Iterator[Decoded]:
    for job in jobs:
        yield gathered(clock.compiled(decode, *job)(*job[:-1]))


def _refilled(jobs: Iterator[Job], clock: _Clock) -> Iterator[Decoded]:
    first = next(jobs)
    program, size = first.program(), len(first.keys)
    carry = clock.call(begin, program, first.canvas, first.keys)
    held = [(0, row) for row in range(size)]  # The job and the row of it in each place.
    results: dict[int, dict[int, Any]] = collections.defaultdict(dict)
    oldest = 0
    for number, job in enumerate(itertools.chain(jobs, [None]), 1):
        entering, drains = job or first, np.bool(job is None)
        carry, *left = clock.call(exchange, program, carry, entering.canvas, entering.keys, drains)
        places, decoded = jax.device_get(left)
        for row, place in enumerate(places):
            (owner, own_row), held[place] = held[place], (number, row)
            results[owner][own_row] = [x[row] for x in decoded]
        while len(results[oldest]) == size:
            rows = map(results.pop(oldest).get, range(size))
            fields: Any = map(np.stack, zip(*rows, strict=True))
            yield Decoded(*fields)
            oldest += 1
