"""The threads that run the model: one for the batches, one to compile, and one for lone rows."""

import collections
import dataclasses
import queue
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from mdlm.core.sizes import round_up_geometrically
from mdlm.inference.trace.steps import Step, Tracer
from mdlm.sampling.record import DecodingRecord
from mdlm.sampling.results import Result
from mdlm.serving.batches import Batch, Programs, batch_key, signature, variant
from mdlm.serving.completion import Completion
from mdlm.serving.limits import Limits, Refusal


class Engine:
    """Runs completions in the order of their arrival. Batches take turns, one advance each."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._compiler, self._lone = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._variants: set[Hashable] = set()
        self._traced: set[Hashable] = set()
        self._programs: dict[Hashable, Programs] = {}
        self._arrivals: queue.SimpleQueue[Completion | None] = queue.SimpleQueue()
        self._batches: list[Batch] = []
        self._lock, self._thread = threading.Lock(), threading.Thread(target=self._run)

    def __enter__(self) -> "Engine":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._arrivals.put(None)
        self._thread.join()
        for executor in (self._lone, self._compiler):
            executor.shutdown(cancel_futures=True)

    @property
    def running(self) -> int:
        """The number of completions in the batches."""
        return sum(len(batch.completions) for batch in self._batches)

    @property
    def variants(self) -> int:
        return len(self._variants)

    def prepare(self, completions: Iterable[Completion]) -> None:
        """Compiles the programs of these completions' shapes, for every batch size."""
        sizes = [2**power for power in range((self._limits.batch_size - 1).bit_length() + 1)]
        for completion in completions:
            self._count(completion)
            programs = self._programs_of(completion)
            programs.prepared(1).result()
            for size in sizes[1:] if programs.grows else ():
                programs.prepared(size).exception()  # A size that does not fit is never used.

    def submit(self, completion: Completion) -> None:
        self._count(completion)
        if completion.traced:
            self._lone.submit(_guarded, [completion], self._trace, completion)
        elif completion.template.free:
            self._lone.submit(_guarded, [completion], self._fill_gap, completion)
        else:

            def arrive(compiled: Future) -> None:
                if not compiled.cancelled() and _guarded([completion], compiled.result):
                    self._arrivals.put(completion)

            self._programs_of(completion).prepared(1).add_done_callback(arrive)

    def _count(self, completion: Completion) -> None:
        with self._lock:
            known = self._variants | {variant(completion.job)}
            if len(known) > self._limits.variants:
                raise Refusal(
                    400,
                    f"this sampler or constraint needs a new program, and the server has compiled "
                    f"its limit of {self._limits.variants}; use an earlier one, or restart it",
                    code="too_many_programs",
                )
            self._variants = known

    def _programs_of(self, completion: Completion) -> Programs:
        with self._lock:
            if (key := signature(completion.job)) not in self._programs:
                self._programs[key] = Programs(completion, self._compiler)
            return self._programs[key]

    def _run(self) -> None:
        waiting: collections.deque[Completion] = collections.deque()
        while True:
            while not (self._arrivals.empty() and (self._batches or waiting)):
                if (completion := self._arrivals.get()) is None:
                    return
                waiting.append(completion)
            while waiting and self.running < self._limits.batch_size:
                if not (completion := waiting.popleft()).cancelled:
                    _guarded([completion], self._admit, completion)
            sound = [x for x in self._batches if _guarded(x.completions, x.advance)]
            self._batches = [batch for batch in sound if batch.completions]

    def _admit(self, completion: Completion) -> None:
        key = batch_key(completion.job)
        batch = next((x for x in self._batches if x.key == key and x.has_room()), None)
        if batch is None:
            self._batches.append(batch := Batch(completion.job, self._programs_of(completion)))
        batch.admit(completion)

    def _trace(self, completion: Completion) -> None:
        decoder, template = completion.decoder, completion.template
        if (key := signature(completion.job)) not in self._traced:
            # A first, silent run compiles, so that the client can time the steps.
            if any(completion.cancelled for _ in decoder.frames(template)):
                return
            self._traced.add(key)

        def emit(step: Step) -> None:
            completion.emit(step._replace(cells=step.cells[template.context :]))

        tracer, last = Tracer(decoder.tokenizer, template), None
        emit(tracer.first)
        for last in decoder.frames(template):
            if completion.cancelled:
                return
            emit(tracer.step(last))
        if last is None:  # There was nothing to fill.
            completion.end(*decoder.generations([template], 1))
        else:
            record = DecodingRecord.empty(last.decoded.tokens.shape)
            completion.end(decoder.read(template, Result(last.decoded, record), 0))

    def _fill_gap(self, completion: Completion) -> None:
        if completion.cancelled:
            return
        template = completion.template
        rows = min(self._limits.batch_size, round_up_geometrically(template.editable + 2) // 2)
        (whole,) = completion.decoder.generations([template], rows)
        before, after = map(len, template.texts)
        completion.end(dataclasses.replace(whole, text=whole.text[before:-after]))


def _guarded(affected: Sequence[Completion], function: Callable[..., Any], *arguments: Any) -> bool:
    """Calls `function`. A failure ends the `affected` completions, and not the thread."""
    try:
        function(*arguments)
    except Exception as error:
        for completion in affected:
            completion.emit(error)
        return False
    return True
