"""Compiles a sampling job without weights, and reports how much memory it would need."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec, make_single_device_sharding

from mdlm.core.errors import InputError
from mdlm.inference.decoding import Decoder
from mdlm.inference.prompts import Template
from mdlm.inference.running import BatchTooLarge, programs
from mdlm.parallel.chips import compile_plan
from mdlm.parallel.memory import capacity, gigabytes, held_bytes, planned_bytes
from mdlm.parallel.placement import by_rows, device_of, mesh_of
from mdlm.sampling.loop import Job


class Plan(NamedTuple):
    """The memory estimate of a sampling job. Sizes are in bytes per device."""

    device: str
    mesh: dict[str, int]
    parameters: int
    rows: int
    context: int  # The number of positions before the window that is decoded.
    window: int
    weights: int
    peak: int
    capacity: int
    fix: str  # What to change if the peak exceeds the capacity. Otherwise it is empty.

    def __str__(self) -> str:
        axes = " x ".join(f"{size} {name}" for name, size in self.mesh.items())
        verdict = "does not fit in" if self.fix else "fits in"
        return (
            f"devices: {math.prod(self.mesh.values())} ({self.device}{'; ' * bool(axes)}{axes})\n"
            f"parameters: {self.parameters:,}\n"
            f"batch: {self.rows} row(s) of {self.context:,} + {self.window:,} slots\n"
            f"bytes per device: {self.peak:,} at the peak ({gigabytes(self.peak)}), "
            f"{self.weights:,} of weights\n"
            f"It {verdict} the {gigabytes(self.capacity)} that JAX may use there"
        ) + (f"; {self.fix}." if self.fix else ".")


def plan(decoder: Decoder, templates: Collection[Template], batch_size: int | None) -> Plan:
    """Returns the plan of the largest batch. A `batch_size` of None is chosen as in a real run."""
    if decoder.searches(templates):
        raise InputError("a dry run cannot plan a gap of free length; write it as <mask:8>")
    mesh, device = mesh_of(decoder.denoiser), device_of(decoder.denoiser)
    rows, weights = decoder.rows(templates, batch_size), held_bytes(decoder.denoiser)
    while True:
        jobs = decoder.jobs(templates, rows)
        job = max(jobs, key=lambda job: (job.canvas.tokens.size, job.canvas.editable.size))
        refill = len(templates) > rows and decoder.refills(rows)
        peak = max(planned_bytes(compile_plan(x)) for x in programs(_abstract(job), refill))
        excess = BatchTooLarge(job, peak, capacity(device)) if peak > capacity(device) else None
        if batch_size or excess is None or not excess.fewer_rows():
            break
        rows = excess.fewer_rows()
    window = job.canvas.editable.shape[1]
    return Plan(
        device=device.device_kind,
        mesh=dict(mesh.shape) if mesh else {},
        parameters=sum(x.size for x in jax.tree.leaves(decoder.denoiser)),
        rows=rows,
        context=job.canvas.tokens.shape[1] - window,
        window=window,
        weights=weights,
        peak=peak,
        capacity=capacity(device),
        fix=excess.fix if excess else "",
    )


def _abstract(job: Job) -> Job:
    """Replaces the job's arrays with abstract shapes, sharded over the model's devices."""
    mesh, device = mesh_of(job.denoiser), make_single_device_sharding(device_of(job.denoiser))

    def placed(tree: Any, sharding: Any) -> Any:
        shapes = jax.eval_shape(lambda x: x, tree)
        return jax.tree.map(lambda x: x.update(sharding=sharding), shapes)

    canvas, requests = placed((job.canvas, job.requests), by_rows(mesh) if mesh else device)
    whole = NamedSharding(mesh, PartitionSpec()) if mesh else device
    sampler, stops, banned = placed((job.sampler, job.stops, job.banned), whole)
    return job._replace(
        sampler=sampler, canvas=canvas, requests=requests, stops=stops, banned=banned
    )
