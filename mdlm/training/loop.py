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
from clu import parameter_overview
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float
from ml_collections import ConfigDict
from tqdm import tqdm

from mdlm.data.pipeline import batches
from mdlm.data.sources import Source, load_source
from mdlm.errors import InputError
from mdlm.generation import LanguageModel, make_sampler
from mdlm.loading import load
from mdlm.model.axes import partition
from mdlm.model.params import Params, abstract_model, param_partitions, with_params
from mdlm.objectives.choose import make_objective
from mdlm.training import validation
from mdlm.training.checkpoints import Checkpoints, saved_steps
from mdlm.training.checks import check_config
from mdlm.training.inherit import starting_params
from mdlm.training.logs import Logs
from mdlm.training.mesh import make_mesh, shard_like_params
from mdlm.training.optimizer import make_optimizer, rate_factor
from mdlm.training.run_folder import Run
from mdlm.training.step import Trainer, TrainState, empty_averages


def train(config: ConfigDict, workdir: Path) -> int:
    """Trains in `workdir`, from its newest checkpoint if it has one. Returns the step reached.

    That is short of `train.steps` after SIGINT or SIGTERM, which save a checkpoint first.
    """
    check_config(config)
    mesh = make_mesh(config)
    earlier = Run.resumable(workdir, config)
    fresh = not (earlier and saved_steps(earlier))
    parent = load(config.init) if config.init and fresh else None
    inherited = earlier or parent
    source = load_source(config, inherited.tokenizer if inherited else None)
    if earlier and earlier.data_fingerprint != source.fingerprint:
        raise InputError(
            f"the run folder {workdir} was trained on other data than "
            f"{config.data.path or 'these grids'}; use its data, or a new --workdir"
        )
    run = Run(workdir, config, source.tokenizer, source.fingerprint)
    _check_sampler(run)
    params = starting_params(run, parent) if parent else None
    with run.locked(), jax.set_mesh(mesh):
        start, steps = max(saved_steps(run), default=0), config.train.steps
        if start > steps:
            raise InputError(
                f"the run folder {workdir} is at step {start}, past train.steps={steps}; "
                "raise that, or use a new --workdir"
            )
        run.write()
        return start if start == steps else _run_steps(run, source, mesh, start, params)


def _check_sampler(run: Run) -> None:
    denoiser = abstract_model(run.model_config)
    try:
        make_sampler(LanguageModel(denoiser, run.tokenizer, run.config), None, {})
    except InputError as error:
        raise InputError(f"--config.sampler.name does not fit the model: {error}") from None


def make_trainer(run: Run) -> Trainer:
    config = run.config
    return Trainer(
        model=run.model_config,
        objective=make_objective(config, run.tokenizer),
        optimizer=make_optimizer(config),
        accumulation=config.train.accumulation,
        ema_decay=config.optimizer.ema,
        seed=config.seed,
    )


def _run_steps(run: Run, source: Source, mesh: Mesh, start: int, params: Params | None) -> int:
    config, settings = run.config, run.config.train
    trainer = make_trainer(run)
    shardings = shard_like_params(
        jax.eval_shape(trainer.init), param_partitions(trainer.model), mesh
    )
    by_row = NamedSharding(mesh, partition("batch"))
    init = jax.jit(trainer.init, out_shardings=shardings)
    update = jax.jit(trainer.step, out_shardings=(shardings, None), donate_argnums=0)

    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(run)))
        state = (
            checkpoints.restore(start, init.eval_shape()) if start else init(jax.device_get(params))
        )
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
            previous = loss
            state, loss = update(state, jax.device_put(next(data), by_row))
            if previous is not None:  # One step behind, so that the devices never wait for it.
                _check_finite(previous, step - 1, run)
            bar.update()
            last, stopping = step == settings.steps, interrupted.is_set()
            validates = settings.validate_every and (last or step % settings.validate_every == 0)

            if last or validates or step % settings.log_every == 0:
                _check_finite(loss, step, run)
                values = {name: float(mean.compute()) for name, mean in state.averages.items()}
                state = state._replace(
                    averages=jax.device_put(empty_averages(), shardings.averages)
                )
                rate = config.optimizer.learning_rate * float(rate_factor(config, step - 1))
                tokens = (step - logged_step) * settings.batch_size * config.data.length
                speed = tokens / (time.perf_counter() - logged_time)
                values |= {"learning_rate": rate, "tokens_per_second": speed}
                if validates:
                    values |= _validate(run, source, state, logs, step)
                logs.scalars(step, values)
                bar.set_postfix(loss=values["loss"], refresh=False)
                logged_step, logged_time = step, time.perf_counter()
            if last or stopping or step % settings.checkpoint_every == 0:
                _check_finite(loss, step, run)
                checkpoints.save(step, state)
            if stopping:
                break
    return step


def _validate(
    run: Run, source: Source, state: TrainState, logs: Logs, step: int
) -> dict[str, float]:
    denoiser = with_params(run.model_config, state.ema or state.params)
    model = LanguageModel(denoiser, run.tokenizer, run.config)
    logs.samples(step, validation.samples(model, source))
    return validation.held_out_bits(model, source)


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
