"""Compiles a training run without weights or data, and reports its memory and FLOPs."""

import copy
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm.checkpoints.convert.importing import Pretrained
from mdlm.checkpoints.opening import read_metadata
from mdlm.checkpoints.run_folder import Run, model_config
from mdlm.core.errors import InputError
from mdlm.data.rows import Batch
from mdlm.model import lora
from mdlm.model.params import abstract_params
from mdlm.parallel.chips import compile_plan
from mdlm.parallel.memory import capacity, gigabytes, held_bytes, working_bytes
from mdlm.parallel.placement import by_rows
from mdlm.tasks import task_of
from mdlm.training.checks import check_config, check_samplers
from mdlm.training.inherit import parent_dtypes
from mdlm.training.programs import Programs, make_trainer, training_mesh
from mdlm.training.rollouts import abstract_train_batch
from mdlm.training.sources import load_source, make_tokenizer, with_stored_source
from mdlm.training.speed import step_flops
from mdlm.training.step import TrainState


class Plan(NamedTuple):
    """The cost estimate of a training run. Sizes are in bytes per device."""

    mesh: dict[str, int]
    parameters: int
    trained: int
    tokens: int  # Per step.
    flops: int
    state: int  # The weights, their average, the optimiser, and any teacher.
    peak: int  # The maximum from loading the weights to the last step.
    largest_gather: int
    capacity: int | None = None  # What JAX may use on an accelerator. A CPU only stands in.

    def __str__(self) -> str:
        axes = " x ".join(f"{size} {name}" for name, size in self.mesh.items())
        trained = f", of which {self.trained:,} train" * (self.trained < self.parameters)
        return (
            f"devices: {math.prod(self.mesh.values())} ({axes})\n"
            f"parameters: {self.parameters:,}{trained}\n"
            f"bytes per device: {self.peak:,} at the peak ({gigabytes(self.peak)}), "
            f"{self.state:,} of state, {self.largest_gather:,} in the largest all-gather\n"
            f"FLOPs a step: {self.flops:.3g}, for {self.tokens:,} tokens"
        ) + self._verdict()

    def _verdict(self) -> str:
        if self.capacity is None:
            return ""
        if self.peak <= self.capacity:
            return f"\nIt fits in the {gigabytes(self.capacity)} that JAX may use there."
        fix = "raise --config.train.accumulation, or lower --config.train.batch_size"
        if self.state > self.capacity / 2:
            fix = "use more --devices with --config.mesh.fsdp=0"
            fix += ", or set --config.model.lora_rank=16" * (self.trained == self.parameters)
        return f"\nIt does not fit in the {gigabytes(self.capacity)} that JAX may use there; {fix}."


def plan(config: ConfigDict, vocab_size: int | None = None, devices: Sequence[Any] = ()) -> Plan:
    """Returns the run's plan. It assumes an accelerator, so the dtype `auto` means bfloat16."""
    check_config(config, reads_data=False)
    config, mesh = copy.deepcopy(config), training_mesh(config, devices)
    parents = {path: read_metadata(path) for path in parent_dtypes(config)}
    run = _described_run(config, parents, vocab_size)
    check_samplers(run)
    programs = Programs(make_trainer(run, mesh=mesh), mesh)
    state, shape = programs.abstract_state(), (config.train.batch_size, config.data.length)
    kinds = np.int32, np.bool_, np.bool_
    batch: Any = [jax.ShapeDtypeStruct(shape, kind, sharding=by_rows(mesh)) for kind in kinds]
    train_batch, rollouts = abstract_train_batch(run, programs.trainer, state, Batch(*batch), mesh)
    lowered = [
        programs.lower_init(loaded=bool(config.init)),
        programs.lower_step(*train_batch),
        *rollouts,
    ]
    # A CPU casts bfloat16 weights to float32. Hoisting that cast would hold all layers at once.
    unhoisted: Any = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
    device = mesh.devices.flat[0]
    options = unhoisted if device.platform == "cpu" else None
    compiled = [compile_plan(x, options) for x in lowered]
    init, step, *rollouts = compiled
    later = Programs(make_trainer(run, config.train.steps, mesh), mesh).abstract_state()
    held = max(held_bytes(state), held_bytes(later))  # The teacher may change between rounds.
    peaks = [
        _loading_peak(run, parents, state, mesh),
        held + init.memory_analysis().temp_size_in_bytes,
        held + held_bytes(train_batch) + working_bytes(step),
        *(held + held_bytes(batch) + working_bytes(x) for x in rollouts),
    ]
    trained, base = (sum(x.size for x in tree.values()) for tree in (state.params, state.base))
    return Plan(
        mesh=dict(mesh.shape),
        parameters=trained + base,
        trained=trained,
        tokens=math.prod(shape),
        flops=step_flops(programs.trainer, state, train_batch),
        state=held,
        peak=max(peaks),
        largest_gather=max(largest_gather(x.as_text()) for x in compiled),
        capacity=None if device.platform == "cpu" else capacity(device),
    )


def _loading_peak(
    run: Run, parents: Mapping[str, Run | Pretrained], state: TrainState, mesh: Mesh
) -> int:
    """Returns a bound on startup memory: the loaded models, derived weights, and one cast."""
    loaded: list[jax.ShapeDtypeStruct] = []
    for path, dtype in parent_dtypes(run.config).items():
        config = model_config(parents[path].config, run.tokenizer).on(mesh)
        trained, base = lora.split(config, abstract_params(config))
        if isinstance(parents[path], Pretrained):
            trained = {name: x.update(dtype=dtype) for name, x in trained.items()}
        loaded += trained.values()
        loaded += (x.update(dtype=config.precision) for x in base.values())
    # LoRA's base takes the place of the loaded weights, unless the student has fewer layers.
    shapes = {x.shape for x in loaded}
    adapted: Iterable[Any] = state.base.values()
    sliced = [x.update(dtype="float32") for x in adapted if x.shape not in shapes]
    made = sliced if state.base else [state.params, state.frozen]
    largest = max((held_bytes(x.update(dtype="float32")) for x in loaded), default=0)
    return held_bytes([loaded, made]) + largest


def _described_run(
    config: ConfigDict, parents: Mapping[str, Run | Pretrained], vocab_size: int | None
) -> Run:
    parent = parents.get(config.teacher or config.init)
    if parent:
        tokenizer = parent.tokenizer
    elif not task_of(config).reads_files:
        tokenizer = load_source(config).tokenizer
    else:
        if vocab_size:
            config.data.tokenizer = "bytes"
        chars = config.data.tokenizer == "chars"  # Only then does the tokenizer need the data.
        tokenizer = make_tokenizer((with_stored_source(config) if chars else config).data)
    if vocab_size:
        if vocab_size < tokenizer.size:
            raise InputError(f"--vocab_size is {vocab_size}; set it to {tokenizer.size} or more")
        tokenizer.size, tokenizer.roles = (
            vocab_size,
            dataclasses.replace(tokenizer.roles, size=vocab_size),
        )
    for each in (config, *(x.config for x in parents.values())):
        each.model.dtype = each.model.dtype.replace("auto", "bfloat16")
    return Run(Path(), config, tokenizer, "", parent.config if parent else None)


def largest_gather(hlo: str) -> int:
    """Returns the size in bytes, per device, of the largest all-gather in a compiled program."""

    def size(result: str) -> int:
        arrays = re.findall(r"[a-z](\d+)\[([\d,]+)\]", result)
        return sum(int(bits) // 8 * math.prod(map(int, dims.split(","))) for bits, dims in arrays)

    return max(map(size, re.findall(r" = (.+?) all-gather(?:-done)?\(", hlo)), default=0)
