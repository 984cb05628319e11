"""Measures training speed: tokens per second, FLOPs, model FLOPs utilization (MFU) and profiles."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import optax
from jax.extend import core
from ml_collections import ConfigDict

from mdlm.core.paths import Location
from mdlm.training.step import Trainer, TrainState

# Peak dense bfloat16 TFLOP/s per JAX device, from vendors' data sheets, by `device_kind` prefix.
_PEAKS = {
    **{"TPU v4": 275, "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459},
    **{"TPU v6 lite": 918, "TPU v6e": 918},
    **{"NVIDIA A100": 312, "NVIDIA H100 80GB HBM3": 989, "NVIDIA H100 PCIe": 756},
    **{"NVIDIA H200 NVL": 835, "NVIDIA H200": 989, "NVIDIA B200": 2250},
}
_PROFILED = range(3, 6)  # The steps of a job to profile. Earlier ones include compilation.


def peak_tflops() -> int:
    """Returns the peak TFLOP/s of one device, or 0 if it is unknown."""
    kind = jax.devices()[0].device_kind
    return next((peak for name, peak in _PEAKS.items() if kind.startswith(name)), 0)


def step_flops(trainer: Trainer, state: TrainState, train_batch: Any) -> int:
    """Returns a step's matmul FLOPs, excluding rematerialisation, the optimiser and rollouts."""
    model, frozen = (
        dataclasses.replace(each, remat=False, attention="dense", logits_at_once=0)
        for each in (trainer.model, trainer.frozen)
    )
    plain = dataclasses.replace(trainer, model=model, frozen=frozen, optimizer=optax.identity())
    return _products(jax.make_jaxpr(plain.step)(state._replace(optimizer=()), *train_batch).jaxpr)


def _products(jaxpr: Any) -> int:
    """Counts the matmul FLOPs in a jaxpr. XLA's own estimate counts a loop's body only once."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            left, result = equation.invars[0].aval, equation.outvars[0].aval
            total += 2 * result.size * math.prod(left.shape[axis] for axis in summed)
        inner = sum(map(_products, core.jaxprs_in_params(equation.params)))
        total += inner * equation.params.get("length", 1)
    return total


class Meter:
    """Measures throughput, time spent waiting for input, and MFU since the last `restart`."""

    def __init__(self, config: ConfigDict, start: int, profile: Location | None) -> None:
        self._tokens = config.train.batch_size * config.data.length
        self._peak = (config.train.peak_tflops or peak_tflops()) * 1e12 * jax.device_count()
        self._start, self._profile, self._tracing = start, profile, contextlib.ExitStack()
        self._counted: tuple[Trainer, int] | None = None
        self.restart(start)

    def before_step(self, step: int, trainer: Trainer, state: TrainState, train_batch: Any) -> None:
        if self._peak and not (self._counted and self._counted[0] is trainer):
            self._counted = trainer, step_flops(trainer, state, train_batch)
        if self._profile and step - self._start in (_PROFILED.start, _PROFILED.stop):
            jax.block_until_ready(state)
            self.close()
            if step - self._start == _PROFILED.start:
                self._tracing.enter_context(jax.profiler.trace(str(self._profile)))

    def restart(self, step: int) -> None:
        self._step, self._time, self._waited = step, time.perf_counter(), 0.0

    def wait_for(self, data: Iterator[Any]) -> Any:
        began, batch = time.perf_counter(), next(data)
        self._waited += time.perf_counter() - began
        return batch

    def read(self, step: int) -> dict[str, float]:
        seconds = time.perf_counter() - self._time
        rate = (step - self._step) / seconds
        mfu = {"mfu": rate * self._counted[1] / self._peak} if self._counted else {}
        return {
            "tokens_per_second": rate * self._tokens,
            "input_wait": self._waited / seconds,
        } | mfu

    def close(self) -> None:
        self._tracing.close()
