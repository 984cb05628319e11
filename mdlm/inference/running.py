"""Runs a series of batches, and times compilation separately from execution."""

import collections
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mdlm.core.errors import InputError
from mdlm.inference.executables import Executables
from mdlm.model.axes import batch_shards
from mdlm.parallel.memory import gigabytes, held_bytes, planned_bytes
from mdlm.parallel.placement import gathered, mesh_of, spread
from mdlm.sampling.loop import Job, begin, complete, stream
from mdlm.sampling.refill import exchange
from mdlm.sampling.results import FinalTokens, Result


class Timed(NamedTuple):
    result: Result
    seconds: float
    compile_seconds: float


class BatchTooLarge(InputError):
    """Raised when a batch's compiled program needs more memory than a device has."""

    def __init__(self, job: Job, needed: int, capacity: int) -> None:
        self._job, self._needed, self._capacity = job, needed, capacity
        rows, slots = job.canvas.tokens.shape
        super().__init__(
            f"out of memory: {rows} row(s) of {slots:,} slots need {gigabytes(needed)} on a device "
            f"that has room for {gigabytes(capacity)}; {self.fix}"
        )

    @property
    def fix(self) -> str:
        split = "split the model over more devices with --config.mesh.tensor"
        if held_bytes(self._job.denoiser) >= self._capacity:
            return split
        fewer = self.fewer_rows()
        return f"lower --batch_size to {fewer}" if fewer else f"lower --max_tokens, or {split}"

    def fewer_rows(self) -> int:
        """Returns a smaller batch size that should fit (a power of two per device), or 0."""
        denoiser = self._job.denoiser
        shards, weights = batch_shards(mesh_of(denoiser)), held_bytes(denoiser)
        local = len(self._job.canvas.tokens) // shards
        if local == 1 or weights >= self._capacity:
            return 0
        fitting = local * (self._capacity - weights) // max(self._needed - weights, 1)
        return shards << max(min(fitting, local - 1), 1).bit_length() - 1


def placed(job: Job) -> Job:
    """Returns the job with its rows sharded over the model's devices."""
    keys = job.requests.keys
    rows = job.canvas, job.requests._replace(keys=jax.random.key_data(keys))
    canvas, requests = spread(rows, mesh_of(job.denoiser))
    keys = jax.random.wrap_key_data(requests.keys, impl=jax.random.key_impl(keys))
    return job._replace(canvas=canvas, requests=requests._replace(keys=keys))


def programs(job: Job, refill: bool) -> list[Any]:
    """Returns the lowered programs that `run` would compile. The job's arrays may be abstract."""
    traced, most = job._replace(most_editable=None), job.most_editable
    program = jax.eval_shape(lambda x: x._replace(most_editable=most).program(), traced)
    given = jax.tree.leaves((job.denoiser, job.sampler, job.stops, job.banned))
    program = jax.tree.unflatten(jax.tree.structure(program), given)  # These have the shardings.
    if not refill:
        return [complete.lower(program, job.canvas, job.requests)]
    first, drains = begin.lower(program, job.canvas, job.requests), jax.ShapeDtypeStruct((), bool)
    return [first, exchange.lower(program, first.out_info, job.canvas, job.requests, drains)]


def check_single_row(job: Job, capacity: int) -> None:
    """Raises `BatchTooLarge` for a row that is to be streamed or traced, if it cannot fit.

    Its plan costs one more compilation, so that is skipped unless the logits might fill the device.
    """
    logits = 4 * job.canvas.editable.shape[1] * job.banned.size
    if held_bytes(job.denoiser) + 8 * logits > capacity:
        needed = planned_bytes(programs(job, refill=False)[0].compile())
        if needed > capacity:
            raise BatchTooLarge(job, needed, capacity)


def run(
    jobs: Iterable[Job], refill: bool, capacity: int, executables: Executables
) -> Iterator[Timed]:
    """Yields each job's result in order. Consecutive jobs of one shape share a program.

    With `refill` they also share a batch, so they may differ only in their canvas and requests. A
    program that needs more than `capacity` bytes per device raises `BatchTooLarge` before it runs.
    """
    for _, group in itertools.groupby(map(placed, jobs), _shapes):
        first = [*itertools.islice(group, 2)]
        clock = _ProgramTimer(first[0], capacity, executables)
        runner = _refilled if refill and len(first) > 1 else _one_by_one
        for result in runner(itertools.chain(first, group), clock):
            yield Timed(result, *clock.read())
            clock.restart()


def streamed(job: Job, executables: Executables) -> Iterator[FinalTokens | Result]:
    """Runs `stream` with the programs of `executables`."""
    if executables.folder is None:  # A jitted function is called with less overhead.
        return stream(job)
    return stream(job, _ProgramTimer(job, sys.maxsize, executables).call)


def _shapes(job: Job) -> Any:
    leaves, structure = jax.tree.flatten((job.sampler, job.canvas, job.requests.settings))
    return structure, [np.shape(x) for x in leaves]


class _ProgramTimer:
    def __init__(self, job: Job, capacity: int, executables: Executables) -> None:
        self._job, self._capacity, self._executables = job, capacity, executables
        self._programs: dict[Any, Any] = {}
        self.restart()

    def call(self, function: Any, *arguments: Any) -> Any:
        if function not in self._programs:
            began = time.perf_counter()
            self._programs[function], needed = self._executables.prepared(function, *arguments)
            self._compiling += time.perf_counter() - began
            if needed > self._capacity:
                raise BatchTooLarge(self._job, needed, self._capacity)
        return self._programs[function](*arguments)

    def restart(self) -> None:
        self._began, self._compiling = time.perf_counter(), 0.0

    def read(self) -> tuple[float, float]:
        return time.perf_counter() - self._began - self._compiling, self._compiling


def _one_by_one(jobs: Iterator[Job], clock: _ProgramTimer) -> Iterator[Result]:
    for job in jobs:
        yield gathered(clock.call(complete, job.program(), job.canvas, job.requests))


def _refilled(jobs: Iterator[Job], clock: _ProgramTimer) -> Iterator[Result]:
    first = next(jobs)
    program, size = first.program(), len(first.canvas.tokens)
    carry = clock.call(begin, program, first.canvas, first.requests)
    held = [(0, row) for row in range(size)]  # The (job, row) at each index of the batch.
    results: dict[int, dict[int, Any]] = collections.defaultdict(dict)
    oldest = 0
    for number, job in enumerate(itertools.chain(jobs, [None]), 1):
        entering, drains = job or first, np.bool(job is None)
        carry, *left = clock.call(
            exchange, program, carry, entering.canvas, entering.requests, drains
        )
        places, finished = jax.device_get(left)
        fields, structure = jax.tree.flatten(finished)
        for row, place in enumerate(places):
            (owner, own_row), held[place] = held[place], (number, row)
            results[owner][own_row] = [x[row] for x in fields]
        while len(results[oldest]) == size:
            rows = map(results.pop(oldest).get, range(size))
            yield jax.tree.unflatten(structure, map(np.stack, zip(*rows, strict=True)))
            oldest += 1
