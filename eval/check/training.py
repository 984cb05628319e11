"""Trains on all devices, resumes from a checkpoint, and compares the two runs."""

import json
import math
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from mdlm.checkpoints.run_folder import Run
from mdlm.checkpoints.weights import checkpoints_of, read_weights
from mdlm.core.sizes import round_up
from mdlm.eval.bench.setup import Setup
from mdlm.eval.bench.timing import Result
from mdlm.eval.check.outcome import Check, CheckFailed, relative_error, within
from mdlm.training.loop import train

_SAVED, _STEPS = 95, 100


def checks() -> dict[str, Check]:
    return {"resume": resume}


def resume() -> Result:
    """Deletes the last checkpoint of a finished run, so that the run repeats its last steps."""
    config = _recipe()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        losses = _train(config, folder)
        saved, uninterrupted = _weights(folder, _SAVED), _weights(folder, _STEPS)
        shutil.rmtree(checkpoints_of(Run.read(folder)) / str(_STEPS))
        _train(config, folder)
        resumed = _weights(folder, _STEPS)
    figures = {"first_loss": losses[0], "last_loss": losses[-1], "devices": jax.device_count()}
    if not losses[-1] < 0.8 * losses[0]:
        raise CheckFailed(f"the loss fell by less than a fifth in {_STEPS} steps", figures)
    # The error is relative to the change that the repeated steps made. A GPU adds up some
    # gradients in no fixed order, so only a CPU has to repeat them exactly.
    error = relative_error(resumed - saved, uninterrupted - saved)
    return within(0.0 if jax.default_backend() == "cpu" else 0.1, {"error": error}, **figures)


def _recipe() -> ConfigDict:
    """A block model of the generated arithmetic task, which needs no data file."""
    devices = jax.device_count()
    fields = {"model.width": 64, "model.heads": 2, "model.layers": 2, "model.unroll": False}
    fields |= {"data.problems": 1024, "mesh.fsdp": math.gcd(devices, 8)}
    fields |= {"train.steps": _STEPS, "train.checkpoint_every": _SAVED, "train.log_every": 5}
    fields |= {"train.batch_size": round_up(16, devices), "train.validate_every": 0}
    optimizer = {"optimizer.warmup_steps": 5, "optimizer.learning_rate": 0.01}
    return Setup().recipe("arithmetic:block", fields | optimizer | {"optimizer.cooldown": 0})


def _train(config: ConfigDict, folder: Path) -> list[float]:
    if train(config, folder) < _STEPS:
        raise KeyboardInterrupt  # The loop caught the signal in order to save a checkpoint.
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def _weights(folder: Path, step: int) -> Float[np.ndarray, " n"]:
    """The trained weights and their moving average, as one vector."""
    trees = [read_weights(Run.read(folder), step, kind)[1] for kind in ("raw", "ema")]
    return np.concatenate([x.ravel() for x in jax.tree.leaves(jax.device_get(trees))])
