"""Orbax checkpoints. Weights are items of their own, so that sampling reads nothing else."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh

from mdlm.errors import InputError, describe
from mdlm.folders import Location, in_bucket
from mdlm.model import lora
from mdlm.model.config import compute_dtype
from mdlm.model.params import Params, abstract_params
from mdlm.parallel import hosts
from mdlm.rounds import Rounds
from mdlm.run_folder import Run
from mdlm.training.step import TrainState

_ITEMS = ("raw", "ema", "base", "frozen", "progress")


def _folder(run: Run) -> Location:
    return (run.path if in_bucket(run.path) else run.path.resolve()) / "checkpoints"


def saved_steps(run: Run) -> list[int]:
    """Finished ones only. Orbax marks those in a bucket, and elsewhere renames them to a number."""
    paths = [path for path in _folder(run).glob("*") if path.name.isdecimal()]
    whole = filter(ocp.utils.is_checkpoint_finalized, paths) if in_bucket(run.path) else paths
    return sorted(int(path.name) for path in whole)


def _items(state: TrainState) -> dict[str, Any]:
    progress = {"step": state.step, "optimizer": state.optimizer, "averages": state.averages}
    trees = state.params, state.ema, state.base, state.frozen, progress
    return {name: tree for name, tree in zip(_ITEMS, trees, strict=True) if tree}


@contextlib.contextmanager
def _reading(run: Run, step: int) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise InputError(
            f"checkpoint {step} of {run.path} is damaged ({describe(error)}); "
            f"move {run.path / 'checkpoints' / str(step)} away to use the one before"
        ) from error


class Checkpoints(contextlib.AbstractContextManager):
    """Saves in the background. Leaving waits for the last save. The end of a round is kept."""

    def __init__(self, run: Run) -> None:
        self._run, self._saving = run, 0
        settings, rounds, policies = (
            run.config.train,
            Rounds.of(run.config),
            ocp.checkpoint_managers,
        )
        kept: list[Any] = [policies.LatestN(settings.keep_checkpoints or None)]
        periods = settings.keep_every, rounds.length if rounds else 0
        kept += [policies.EveryNSteps(period) for period in periods if period]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(kept), cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(_folder(run), options=options)

    def due(self, step: int) -> bool:
        periods = self._run.config.train.checkpoint_every, self._run.config.train.keep_every
        return any(period and step % period == 0 for period in periods)

    def save(self, step: int, state: TrainState) -> None:
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(state).items()}
        with self._writing():
            self._manager.wait_until_finished()
            self._saving = step
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def check(self) -> None:
        """Raises what the save in the background has met."""
        with self._writing():
            self._manager.check_for_errors()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore's are ValueErrors.
            raise InputError(
                f"cannot save checkpoint {self._saving} in {self._run.path} ({describe(error)}); "
                "the earlier ones are whole, so make room there, and the same command resumes"
            ) from error

    def restore(self, step: int, abstract: TrainState) -> TrainState:
        """Reads onto the shardings of `abstract`, whatever devices saved it."""
        items = {name: ocp.args.StandardRestore(tree) for name, tree in _items(abstract).items()}
        with _reading(self._run, step):
            read = self._manager.restore(step, args=ocp.args.Composite(**items))
        optional: Any = {name: read.get(name) or {} for name in ("ema", "base", "frozen")}
        return TrainState(params=read["raw"], **optional, **read["progress"])

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is not None and jax.process_count() > 1:  # A save might wait for a dead host.
            return
        with contextlib.suppress(InputError) if kind else contextlib.nullcontext(), self._writing():
            self._manager.close()


def read_weights(
    run: Run, step: int | None, weights: str, mesh: Mesh | None = None
) -> tuple[int, Params]:
    """A step's `ema` or `raw` weights, with any base. None is the newest step."""
    # A run that is still training may gain a step between two hosts' looks.
    steps = hosts.from_first(lambda: saved_steps(run)) if mesh else saved_steps(run)
    if not steps:
        raise InputError(f"{run.path} has no checkpoint yet; train until the first is saved")
    step = steps[-1] if step is None else step
    if step not in steps:
        raise InputError(f"{run.path} has no checkpoint of step {step}; choose from {steps}")
    trained, base = lora.split(run.model_config, abstract_params(run.model_config.on(mesh)))
    dtype = compute_dtype(run.config.model.dtype)
    base = {name: x.update(dtype=dtype) for name, x in base.items()}
    items = {weights: trained} | ({"base": base} if base else {})
    folder, handler = _folder(run) / str(step), ocp.StandardCheckpointHandler()
    with ocp.Checkpointer(handler) as reader, _reading(run, step):
        stored: list[Any] = [handler.metadata(epath.Path(folder / item)) for item in items]
        found = {name: x for metadata in stored for name, x in metadata.tree.items()}
        expected = trained | base
        for name in sorted(found.keys() | expected.keys()):
            shapes = [tree[name].shape if name in tree else "absent" for tree in (found, expected)]
            if shapes[0] != shapes[1]:
                raise InputError(
                    f"{run.path}: the tensor {name} is {shapes[0]} in checkpoint {step} and "
                    f"{shapes[1]} by the config; restore the run's own run.json"
                )
        read = [reader.restore(folder / k, ocp.args.StandardRestore(x)) for k, x in items.items()]
        return step, {name: x for tree in read for name, x in tree.items()}
