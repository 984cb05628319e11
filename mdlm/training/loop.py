"""The one training loop."""

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
from clu import parameter_overview
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float
from ml_collections import ConfigDict
from tqdm import tqdm

from mdlm.data.pipeline import batches
from mdlm.data.sources import Source, load_source
from mdlm.errors import InputError
from mdlm.generation import LanguageModel
from mdlm.model.axes import partition
from mdlm.model.params import Params, with_params
from mdlm.rounds import Rounds, config_at
from mdlm.scorers import Scorer
from mdlm.training import validation
from mdlm.training.checkpoints import Checkpoints, saved_steps
from mdlm.training.checks import check_config, check_samplers, task_scorer
from mdlm.training.inherit import load_parents, starting_point
from mdlm.training.logs import Logs
from mdlm.training.mesh import make_mesh
from mdlm.training.optimizer import rate_factor
from mdlm.training.practice import Practice
from mdlm.training.programs import Programs, make_trainer
from mdlm.training.run_folder import Run
from mdlm.training.step import TrainState


def train(config: ConfigDict, workdir: Path) -> int:
    """Trains in `workdir`, from its newest checkpoint if it has one. Returns the step reached.

    That is short of `train.steps` after SIGINT or SIGTERM, which save a checkpoint first.
    """
    check_config(config)
    mesh = make_mesh(config)
    earlier = Run.resumable(workdir, config)
    fresh = not (earlier and saved_steps(earlier))
    parent, frozen = load_parents(config, mesh) if fresh else (None, None)
    inherited = earlier or parent or frozen
    source = load_source(config, inherited.tokenizer if inherited else None)
    if earlier and earlier.data_fingerprint != source.fingerprint:
        raise InputError(
            f"the run folder {workdir} was trained on other data than "
            f"{config.data.path or 'these grids'}; use its data, or a new --workdir"
        )
    frozen_config = frozen.config if frozen else earlier and earlier.frozen_config
    run = Run(workdir, config, source.tokenizer, source.fingerprint, frozen_config)
    check_samplers(run)
    scorer = task_scorer(config, source)
    weights = [*starting_point(run, parent, frozen)] if frozen else []
    del parent, frozen, inherited
    with run.locked(), jax.set_mesh(mesh):
        start, steps = max(saved_steps(run), default=0), config.train.steps
        if start > steps:
            raise InputError(
                f"the run folder {workdir} is at step {start}, past train.steps={steps}; "
                "raise that, or use a new --workdir"
            )
        run.write()
        return start if start == steps else _run_steps(run, source, scorer, mesh, start, weights)


def _run_steps(
    run: Run,
    source: Source,
    scorer: Scorer | None,
    mesh: Mesh,
    start: int,
    weights: list[Params],
) -> int:
    config, settings, rounds = run.config, run.config.train, Rounds.of(run.config)
    programs = Programs(make_trainer(run, max(start, 1)), mesh)
    practice, by_row = Practice(run, source, scorer), NamedSharding(mesh, partition("batch"))

    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(run)))
        if start:
            state = checkpoints.restore(start, programs.init.eval_shape())
        else:
            state = programs.init(*weights)
            weights.clear()  # The state has copies.
        logs = stack.enter_context(contextlib.closing(Logs(run.path, start)))
        data = batches(source.train, batch_size=settings.batch_size, seed=config.seed, start=start)
        stack.callback(data.close)
        print(
            f"{f'Resuming at step {start}' if start else 'Training'}: "
            f"{parameter_overview.count_parameters(state.params):,} parameters on "
            f"{mesh.size} {jax.default_backend()} device(s)",
            file=sys.stderr,
        )
        bar = stack.enter_context(tqdm(initial=start, total=settings.steps, mininterval=1))
        interrupted = stack.enter_context(_noting_signals())
        loss, logged_step, logged_time = None, start, time.perf_counter()

        for step in range(start + 1, settings.steps + 1):
            if rounds and step > 1 and rounds.ends(step - 1):  # The student becomes the teacher.
                state = state._replace(
                    frozen=jax.tree.map(jnp.copy, state.base | (state.ema or state.params))
                )
                if programs.trainer.frozen != run.model_config:
                    programs = Programs(make_trainer(run, step), mesh)
            rows, batch = next(data)
            lesson = practice(programs.trainer, state, step, rows, jax.device_put(batch, by_row))
            previous = loss
            state, loss = programs.step(state, *lesson)
            if previous is not None:  # One step behind, so that the devices never wait for it.
                _check_finite(previous, step - 1, run)
            bar.update()
            ends, stopping = (
                step == settings.steps or (rounds and rounds.ends(step)),
                interrupted.is_set(),
            )
            validates = settings.validate_every and (ends or step % settings.validate_every == 0)

            if ends or validates or step % settings.log_every == 0:
                _check_finite(loss, step, run)
                values = {name: float(mean.compute()) for name, mean in state.averages.items()}
                empty = programs.trainer.empty_averages()
                state = state._replace(averages=jax.device_put(empty, programs.shardings.averages))
                rate = config.optimizer.learning_rate * float(rate_factor(config, step - 1))
                tokens = (step - logged_step) * settings.batch_size * config.data.length
                speed = tokens / (time.perf_counter() - logged_time)
                values |= {"learning_rate": rate, "tokens_per_second": speed}
                measured = _validate(run, source, scorer, state, logs, step) if validates else {}
                logs.scalars(step, values | measured)
                if rounds and ends:
                    sampler = {"sampler": config.sampler.name, "steps": rounds.steps(step)}
                    logs.round(step, {"round": rounds.number(step), **sampler, **measured})
                bar.set_postfix(loss=values["loss"], refresh=False)
                logged_step, logged_time = step, time.perf_counter()
            if ends or stopping or step % settings.checkpoint_every == 0:
                _check_finite(loss, step, run)
                checkpoints.save(step, state)
            if stopping:
                break
    return step


def _validate(
    run: Run, source: Source, scorer: Scorer | None, state: TrainState, logs: Logs, step: int
) -> dict[str, float]:
    denoiser = with_params(run.model_config, state.base | (state.ema or state.params))
    model = LanguageModel(denoiser, run.tokenizer, config_at(run.config, step))
    values, samples = validation.validate(model, source, scorer)
    logs.samples(step, samples)
    return values


def _check_finite(loss: Float[Array, ""], step: int, run: Run) -> None:
    if not math.isfinite(loss):
        raise InputError(
            f"training diverged at step {step}, and {run.path} keeps only checkpoints from before "
            "it; try a lower --config.optimizer.learning_rate in a new --workdir"
        )


@contextlib.contextmanager
def _noting_signals() -> Iterator[threading.Event]:
    """Turns SIGINT and SIGTERM into an event, so that the step in flight can be saved."""
    event = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = {number: signal.signal(number, lambda *_: event.set()) for number in numbers}
    try:
        yield event
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
