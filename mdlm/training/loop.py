"""The one training loop."""

import contextlib
import math
from collections.abc import Sequence

import jax
from clu import parameter_overview
from jax.sharding import Mesh
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from mdlm.checkpoints.opening import read_metadata
from mdlm.checkpoints.run_folder import Run
from mdlm.checkpoints.weights import saved_steps
from mdlm.core.errors import InputError, out_of_memory
from mdlm.core.paths import Location
from mdlm.core.progress import progress, say
from mdlm.data.pipeline import batches
from mdlm.inference.language_model import LanguageModel
from mdlm.model.config import describe_precision
from mdlm.model.params import Params
from mdlm.objectives.choose import config_at, rounds_of
from mdlm.parallel import hosts
from mdlm.parallel.memory import capacity, gigabytes, held_bytes
from mdlm.parallel.placement import HostShard
from mdlm.tasks import Scorer, Source
from mdlm.training import validation
from mdlm.training.answers import answered_source
from mdlm.training.callbacks import Callback, named_callbacks, notify, started
from mdlm.training.checkpoints import Checkpoints
from mdlm.training.checks import check_config, check_prompts, check_samplers, check_users_loss
from mdlm.training.inherit import load_parents, starting_point
from mdlm.training.lock import locked
from mdlm.training.logs import Logs
from mdlm.training.optimizer import rate_factor
from mdlm.training.programs import Programs, make_trainer, training_mesh
from mdlm.training.rollouts import RolloutCollector
from mdlm.training.sources import choose_draft_vocabulary, load_source
from mdlm.training.speed import Meter
from mdlm.training.stopping import stop_requests
from mdlm.training.validation import task_scorer

# Advice for out-of-memory errors. An existing run cannot change its batch size or length.
_SMALLER_STATE = (
    "the weights do not fit; shard them over more devices with --config.mesh.fsdp=0, "
    "or train adapters with --config.model.lora_rank=16 in a new --workdir"
)
_SMALLER_BATCH = "lower --config.train.batch_size or --config.data.length in a new --workdir"
_SMALLER_STEP = f"raise --config.train.accumulation, or {_SMALLER_BATCH}"
_SMALLER_VALIDATION = (
    "lower --config.train.validation_rows, or set --config.train.validate_every=0 to skip it"
)


@out_of_memory(_SMALLER_STATE)
def train(
    config: ConfigDict, workdir: Location, profile: bool = False, callbacks: Sequence[Callback] = ()
) -> int:
    """Trains in `workdir`, from its newest checkpoint if it has one. Returns the step reached.

    SIGINT and SIGTERM save a checkpoint and return early, before `train.steps`.
    """
    check_config(config)
    mesh, callbacks = training_mesh(config), [*named_callbacks(config.train.callbacks), *callbacks]
    earlier = Run.resumable(workdir, config)
    fresh = not (earlier and saved_steps(earlier))
    source = None
    if config.data.own_answers:  # This comes first, so that `init` is not in memory twice.
        tokenizer = (earlier or read_metadata(config.init)).tokenizer
        source = answered_source(config, tokenizer, workdir, mesh)
    parent, frozen = load_parents(config, mesh) if fresh else (None, None)
    inherited = earlier or parent or frozen
    source = source or load_source(config, inherited.tokenizer if inherited else None)
    choose_draft_vocabulary(config, source)
    frozen_config = frozen.config if frozen else earlier and earlier.frozen_config
    precision = earlier.precision if earlier and not fresh else ""
    run = Run(workdir, config, source.tokenizer, source.fingerprint, frozen_config, precision)
    check_users_loss(run, source)
    check_samplers(run)
    check_prompts(config, source)
    scorer = task_scorer(config, source)
    weights = [*starting_point(run, parent, frozen)] if frozen else []
    del parent, frozen, inherited
    if not hosts.agree([config.to_json(sort_keys=True), source.fingerprint]):
        raise InputError("the processes differ in their config or data; give all the same")

    with contextlib.ExitStack() as stack:
        start = hosts.from_first(lambda: _claim(run, stack))
        if not hosts.agree(Run.exists(workdir) and max(saved_steps(run), default=0)):
            raise InputError(f"the hosts do not share {workdir}; use gs:// or a common file system")
        if start == config.train.steps:
            return start
        stack.enter_context(started(callbacks, config, workdir, start))
        return _run_steps(run, source, scorer, mesh, start, weights, profile, callbacks)


def _claim(run: Run, stack: contextlib.ExitStack) -> int:
    """Locks the run folder, checks it again in case it changed, and returns its latest step."""
    stack.enter_context(locked(run.path))
    earlier, steps = Run.resumable(run.path, run.config), run.config.train.steps
    if earlier and earlier.data_fingerprint != run.data_fingerprint:
        raise InputError(
            f"the run folder {run.path} was trained on other data than "
            f"{run.config.data.path or 'these examples'}; use its data, or a new --workdir"
        )
    if (start := max(saved_steps(run), default=0)) > steps:
        raise InputError(
            f"the run folder {run.path} is at step {start}, past train.steps={steps}; "
            "raise that, or use a new --workdir"
        )
    run.write()
    return start


def _run_steps(
    run: Run,
    source: Source,
    scorer: Scorer | None,
    mesh: Mesh,
    start: int,
    weights: list[Params],
    profile: bool,
    callbacks: Sequence[Callback],
) -> int:
    config, settings, rounds = run.config, run.config.train, rounds_of(run.config)
    programs = Programs(make_trainer(run, max(start, 1), mesh), mesh)
    _check_room(programs, mesh)
    share = HostShard(mesh, settings.batch_size)
    collector = RolloutCollector(run, source, scorer, share)

    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(Checkpoints(run, start))
        if start:
            state = checkpoints.restore(start, programs.abstract_state())
        else:
            # Waiting makes a failed allocation raise here, and not in the first step.
            state = jax.block_until_ready(programs.init(*weights))
            weights.clear()  # Frees the weights that the state does not use.
        stack.enter_context(out_of_memory(_SMALLER_STEP))
        logs = stack.enter_context(contextlib.closing(Logs(run.path, start)))
        order = {"batch_size": settings.batch_size, "seed": config.seed, "start": start}
        data = stack.enter_context(contextlib.closing(batches(source.train, share.rows, **order)))
        trained, base = map(parameter_overview.count_parameters, (state.params, state.base))
        say(
            f"{f'Resuming at step {start}' if start else 'Training'}: "
            f"{f'{trained:,} trainable of ' * bool(base)}{trained + base:,} parameters on "
            f"{mesh.size} {jax.default_backend()} device(s), "
            f"in {describe_precision(programs.trainer.model.precision)}"
        )
        bar = stack.enter_context(progress(initial=start, total=settings.steps, mininterval=1))
        should_stop = stack.enter_context(stop_requests())
        meter = Meter(config, start, run.path / "tensorboard" if profile else None)
        stack.callback(meter.close)
        loss = None

        for step in range(start + 1, settings.steps + 1):
            if rounds and step > 1 and rounds.ends(step - 1):  # The student becomes the teacher.
                if (promoted := programs.trainer.promoted()) != programs.trainer:
                    programs = Programs(promoted, mesh)
                state = state._replace(frozen={})  # Frees the old teacher first.
                state = programs.promote(state)
            rows, batch = meter.wait_for(data)
            with out_of_memory(_SMALLER_BATCH):
                train_batch = collector(programs.trainer, state, step, rows, share.put(batch))
            meter.before_step(step, programs.trainer, state, train_batch)
            previous = loss
            state, loss = programs.step(state, *train_batch)
            del train_batch  # Frees it before the next rollouts are allocated.
            if previous is not None:  # Checks one step late, so that the devices never wait.
                _check_finite(previous, step - 1, run)
            bar.update()
            stopping = should_stop(step)
            ends = step == settings.steps or (rounds and rounds.ends(step))
            validates = settings.validate_every and (ends or step % settings.validate_every == 0)

            if ends or validates or step % settings.log_every == 0:
                _check_finite(loss, step, run)
                averages = jax.device_get(state.averages)
                values = {name: float(mean.compute()) for name, mean in averages.items()}
                state = state._replace(averages=programs.empty_averages())
                rate = config.optimizer.learning_rate * float(rate_factor(config, step - 1))
                values |= {"learning_rate": rate, **meter.read(step)}
                measured: dict[str, float] = {}
                if validates:
                    denoiser = programs.trainer.model_with(state, state.averaged)
                    model = LanguageModel(denoiser, run.tokenizer, config_at(config, step))
                    with out_of_memory(_SMALLER_VALIDATION):
                        measured, samples = validation.validate(model, source, scorer, bool(rounds))
                    logs.samples(step, samples)
                    notify(callbacks if samples else (), "on_samples", step, samples)
                    checkpoints.note(step, measured)
                logs.scalars(step, values | measured)
                notify(callbacks, "on_metrics", step, values | measured)
                if rounds and ends:
                    sampler = {"sampler": config.sampler.name, "steps": rounds.steps(step)}
                    logs.round(step, {"round": rounds.number(step), **sampler, **measured})
                bar.set_postfix(loss=values["loss"], refresh=False)
                meter.restart(step)
                checkpoints.check()
            if ends or stopping or checkpoints.due(step):
                _check_finite(loss, step, run)
                logs.flush()
                checkpoints.save(step, state)
            if stopping:
                break
    return step


def _check_room(programs: Programs, mesh: Mesh) -> None:
    """Refuses a state that cannot fit. On a CPU, the system would kill the job without a word."""
    size, room = held_bytes(programs.abstract_state()), capacity(mesh.local_devices[0])
    if size > room:
        raise InputError(
            f"out of memory: the training state takes {gigabytes(size)} on a device that has room "
            f"for {gigabytes(room)}; {_SMALLER_STATE}"
        )


def _check_finite(loss: Float[Array, ""], step: int, run: Run) -> None:
    if not math.isfinite(loss):
        raise InputError(
            f"training diverged at step {step}, and {run.path} keeps only checkpoints from before "
            "it; try a lower --config.optimizer.learning_rate in a new --workdir"
        )
