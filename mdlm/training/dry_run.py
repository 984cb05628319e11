"""Compiles a run for its mesh without weights or data, and says what it would take."""

import copy
import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from mdlm.data.rows import Batch
from mdlm.errors import InputError
from mdlm.loading import read_description
from mdlm.parallel.placement import by_rows
from mdlm.run_folder import Run
from mdlm.sources import load_source, make_tokenizer
from mdlm.training.checks import check_config, check_samplers
from mdlm.training.practice import abstract_lesson
from mdlm.training.programs import Programs, make_trainer, training_mesh
from mdlm.training.speed import step_flops


class Plan(NamedTuple):
    """Sizes are bytes on one device."""

    mesh: dict[str, int]
    parameters: int
    trained: int
    tokens: int  # A step's.
    flops: int
    state: int  # The weights, their average, the optimiser, and any teacher.
    peak: int  # With gradients and activations, in the hungriest program.
    largest_gather: int

    def __str__(self) -> str:
        axes = " x ".join(f"{size} {name}" for name, size in self.mesh.items())
        trained = f", of which {self.trained:,} train" * (self.trained < self.parameters)
        return (
            f"devices: {math.prod(self.mesh.values())} ({axes})\n"
            f"parameters: {self.parameters:,}{trained}\n"
            f"bytes per device: {self.peak:,} at the peak ({self.peak / 1e9:.1f} GB), "
            f"{self.state:,} of state, {self.largest_gather:,} in the largest all-gather\n"
            f"FLOPs a step: {self.flops:.3g}, for {self.tokens:,} tokens"
        )


def plan(config: ConfigDict, vocab_size: int | None = None, devices: Sequence[Any] = ()) -> Plan:
    """For an accelerator, whatever compiles it: a dtype of `auto` is bfloat16."""
    check_config(config, reads_data=False)
    run, mesh = _described_run(copy.deepcopy(config), vocab_size), training_mesh(config, devices)
    check_samplers(run)
    programs = Programs(make_trainer(run, mesh=mesh), mesh)
    state, shape = programs.abstract_state(), (config.train.batch_size, config.data.length)
    kinds = np.int32, np.bool_, np.bool_
    batch: Any = [jax.ShapeDtypeStruct(shape, kind, sharding=by_rows(mesh)) for kind in kinds]
    lesson, rollouts = abstract_lesson(run, programs.trainer, state, Batch(*batch), mesh)
    lowered = [programs.init.lower(), programs.step.lower(state, *lesson), *rollouts]
    # A CPU widens bfloat16 weights to float32. Left to hoist that, it would do all layers at once.
    unhoisted: Any = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
    compiled: list[Any] = [
        x.compile(unhoisted if mesh.devices.flat[0].platform == "cpu" else None) for x in lowered
    ]
    held = sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(state)
    )
    trained, base = (sum(x.size for x in tree.values()) for tree in (state.params, state.base))
    return Plan(
        mesh=dict(mesh.shape),
        parameters=trained + base,
        trained=trained,
        tokens=math.prod(shape),
        flops=step_flops(programs.trainer, state, lesson),
        state=held,
        peak=held + max(x.memory_analysis().temp_size_in_bytes for x in compiled),
        largest_gather=max(largest_gather(x.as_text()) for x in compiled),
    )


def _described_run(config: ConfigDict, vocab_size: int | None) -> Run:
    origin = config.teacher or config.init
    parent = read_description(origin) if origin else None
    if parent:
        tokenizer = parent.tokenizer
    elif config.data.kind != "text":
        tokenizer = load_source(config).tokenizer
    else:
        if vocab_size:
            config.data.tokenizer = "bytes"
        tokenizer = make_tokenizer(config.data)
    if vocab_size:
        if vocab_size < tokenizer.size:
            raise InputError(f"--vocab_size is {vocab_size}; set it to {tokenizer.size} or more")
        tokenizer.size, tokenizer.roles = (
            vocab_size,
            dataclasses.replace(tokenizer.roles, size=vocab_size),
        )
    for each in (config, *([parent.config] if parent else [])):
        each.model.dtype = each.model.dtype.replace("auto", "bfloat16")
    return Run(Path(), config, tokenizer, "", parent.config if parent else None)


def largest_gather(hlo: str) -> int:
    """The bytes that any one all-gather of a compiled program gives a device."""

    def size(result: str) -> int:
        arrays = re.findall(r"[a-z](\d+)\[([\d,]+)\]", result)
        return sum(int(bits) // 8 * math.prod(map(int, dims.split(","))) for bits, dims in arrays)

    return max(map(size, re.findall(r" = (.+?) all-gather(?:-done)?\(", hlo)), default=0)
