"""Benchmark cases on training: speed against a peer, input wait, memory and MFU."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm.checkpoints.run_folder import Run
from mdlm.data.rows import Batch
from mdlm.eval.bench import limits
from mdlm.eval.bench.setup import PASSAGE, Setup, without_weights
from mdlm.eval.bench.timing import Disagreement, Result, race, unchecked
from mdlm.inference.language_model import LanguageModel
from mdlm.model.config import NARROW
from mdlm.model.params import with_params
from mdlm.parallel.placement import HostShard
from mdlm.training.dry_run import plan
from mdlm.training.loop import train
from mdlm.training.programs import Programs, make_trainer, training_mesh
from mdlm.training.speed import peak_tflops, step_flops

# These match the peer: AdamW at a constant rate, with clipping but no weight decay or EMA.
PLAIN_ADAMW: dict[str, Any] = {"optimizer.name": "adamw", "optimizer.learning_rate": 1e-3}
PLAIN_ADAMW |= {"optimizer.ema": 0, "optimizer.weight_decay": 0, "train.steps": 10**6}
PLAIN_ADAMW |= {"optimizer.warmup_steps": 0, "optimizer.cooldown": 0}


class TrainingSteps:
    """Runs `Programs.step` on batches already on the device. Calling it returns the losses."""

    def __init__(self, config: ConfigDict, vocabulary: int, steps: int) -> None:
        self.tokenizer, mesh = without_weights(config, vocabulary).tokenizer, training_mesh(config)
        if jax.default_backend() != "cpu" or config.model.width > NARROW:
            # One device, as the peer has. The command splits a CPU only for a narrow model.
            mesh = Mesh(mesh.devices[:1, :1, :1], mesh.axis_names, mesh.axis_types)
        self.trainer = make_trainer(Run(Path(), config, self.tokenizer, ""), mesh=mesh)
        self.programs, rows = Programs(self.trainer, mesh), config.train.batch_size
        text = np.resize(self.tokenizer.encode(PASSAGE), (steps, rows, config.data.length))
        self.batches = [HostShard(mesh, rows).put(Batch.of(tokens)) for tokens in text]
        self.state, self.work = self.programs.init(), (text.size, "tokens")

    def __call__(self) -> list[float]:
        losses = []
        for batch in self.batches:
            self.state, loss = self.programs.step(self.state, batch, {})
            losses.append(loss)
        return [float(loss) for loss in jax.device_get(losses)]


def training(setup: Setup) -> Result:
    from mdlm.eval.bench import peers

    config = setup.recipe("text", PLAIN_ADAMW)
    ours = TrainingSteps(config, 258, setup.steps)
    trainer, mask_id = ours.trainer, ours.tokenizer.mask_id
    start = LanguageModel(with_params(trainer.model, ours.state.params), ours.tokenizer, config)
    peer, corrupt = peers.Peer(start, [mask_id], trains=True), jax.jit(trainer.objective.corrupt)
    lessons = [corrupt(trainer.key(step), x) for step, x in enumerate(ours.batches, 1)]
    theirs = peers.training(peer, config, lessons, mask_id, setup.compiled)

    def check(ours: Sequence[float], theirs: Sequence[float]) -> Result:
        """Compares the losses at every step, which also checks the gradients and optimiser."""
        error = float(np.abs(np.divide(theirs, ours) - 1).max())
        if not error < (1e-3 if peer.exact else 0.05):
            raise Disagreement(f"the losses differ by up to {error:.2%} on the same noise")
        return {"loss_error": error}

    label = f"{config.train.batch_size} rows of {config.data.length}"
    timed = race(label, ours, theirs, check, work=ours.work, repeats=setup.repeats)
    flops = setup.steps * step_flops(trainer, ours.state, (ours.batches[0], {}))
    return {"peer": peer.about, "races": [limits.of_throughput(timed, peer.precision, flops)]}


def input_wait(setup: Setup) -> Result:
    """Measures the wait for input over the last third of a real run, well after compilation."""
    steps = 6 * setup.steps
    fields = {"train.steps": steps, "train.log_every": steps // 3, "train.validate_every": 0}
    with tempfile.TemporaryDirectory() as scratch:
        book, run = Path(scratch, "book.txt"), Path(scratch, "run")
        book.write_text(PASSAGE * 3000)
        if train(setup.recipe("text", PLAIN_ADAMW | fields | {"data.path": book}), run) < steps:
            raise KeyboardInterrupt  # The loop caught the signal to save a checkpoint.
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return {"figures": {name: last[name] for name in ("input_wait", "tokens_per_second")}}


def memory(setup: Setup) -> Result:
    """Estimates peak memory at one row per device. Each peak includes the fixed-size state."""
    fields = {"size": "100m", "model.remat": True, "train.batch_size": jax.device_count()}
    plans = {
        length: plan(setup.recipe("text", PLAIN_ADAMW | fields | {"data.length": length}), 128_000)
        for length in setup.lengths
    }
    figures = {f"peak_bytes_at_{length}": each.peak for length, each in plans.items()}
    return {"figures": {"state_bytes": plans[setup.lengths[0]].state, **figures}}


def mfu(setup: Setup) -> Result:
    fields = {"size": "400m", "train.batch_size": 16, "data.length": 1024}
    config = setup.recipe("text", PLAIN_ADAMW | fields)
    ours = TrainingSteps(config, 32_768, setup.steps)
    flops = setup.steps * step_flops(ours.trainer, ours.state, (ours.batches[0], {}))
    label = f"{config.train.batch_size} rows of {config.data.length}"
    timed = race(label, ours, {}, unchecked, work=ours.work, repeats=setup.repeats)
    tflops = flops / timed["sides"]["mdlm"]["median"] / 1e12
    share = tflops / peak if (peak := peak_tflops()) else None
    return {"races": [timed], "figures": {"tflops": tflops, "mfu": share}}
