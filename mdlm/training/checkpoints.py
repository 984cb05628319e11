"""Orbax checkpoints. Each set of weights is a separate item, so that sampling reads only one."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp

from mdlm.checkpoints.checksums import write_checksums
from mdlm.checkpoints.metrics import best_step, read_metrics
from mdlm.checkpoints.run_folder import Run
from mdlm.checkpoints.weights import checkpoints_of, reading, saved_steps
from mdlm.core.errors import InputError, explained
from mdlm.core.paths import in_bucket
from mdlm.model.params import Params
from mdlm.objectives.choose import rounds_of
from mdlm.parallel import hosts
from mdlm.training.step import TrainState

_ITEMS = ("raw", "ema", "base", "frozen", "progress")
_SAVE_SECONDS = 3600  # The other hosts wait this long at most, while the first reads a save back.


def _items(state: TrainState) -> dict[str, Any]:
    progress = {"step": state.step, "optimizer": state.optimizer, "averages": state.averages}
    trees = state.params, state.ema, state.base, state.frozen, progress
    return {name: tree for name, tree in zip(_ITEMS, trees, strict=True) if tree}


def _kept_validations(run: Run, start: int) -> list[dict[str, Any]]:
    steps = {step for step in saved_steps(run) if step <= start}
    return [line for line in read_metrics(run) if line["step"] in steps]


class _Best(ocp.checkpoint_managers.PreservationPolicy):
    def __init__(self, choose: Callable[[list[int]], int | None]) -> None:
        self._choose = choose

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        best = self._choose([checkpoint.step for checkpoint in checkpoints])
        return [checkpoint.step == best for checkpoint in checkpoints]


class Checkpoints(contextlib.AbstractContextManager):
    """Saves checkpoints in the background, and waits for the last one on exit.

    The best checkpoint, and the one at the end of each distillation round, are never deleted.
    """

    def __init__(self, run: Run, start: int) -> None:
        self._run, self._saving = run, 0
        self._validations: list[Any] = hosts.from_first(lambda: _kept_validations(run, start))
        settings, rounds, policies = (
            run.config.train,
            rounds_of(run.config),
            ocp.checkpoint_managers,
        )
        kept: list[Any] = [policies.LatestN(settings.keep_checkpoints or None), _Best(self._best)]
        periods = settings.keep_every, rounds.length if rounds else 0
        kept += [policies.EveryNSteps(period) for period in periods if period]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(kept),
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(
                timeout_secs=_SAVE_SECONDS, post_finalization_callback=self._add_checksums
            ),
        )
        self._manager = ocp.CheckpointManager(checkpoints_of(run), options=options)

    def due(self, step: int) -> bool:
        periods = self._run.config.train.checkpoint_every, self._run.config.train.keep_every
        regular = any(period and step % period == 0 for period in periods)
        latest = self._validations[-1]["step"] if self._validations else None
        return regular or step == latest == self._best(x["step"] for x in self._validations)

    def note(self, step: int, measured: Mapping[str, float]) -> None:
        """Takes a validation's metrics, which make its step due if they are the best so far."""
        self._validations.append({"step": step, **measured})

    def _best(self, among: Iterable[int]) -> int | None:
        return best_step(self._run, self._validations, among)

    def save(self, step: int, state: TrainState) -> None:
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(state).items()}
        with self._writing():
            self._manager.wait_until_finished()
        self._saving = step
        with self._writing():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def _add_checksums(self) -> None:
        """Orbax calls this on the first host, once all have written and before it commits."""
        # A bucket's folder has its final name from the start.
        suffix = "" if in_bucket(self._run.path) else ocp.utils.TMP_DIR_SUFFIX
        folder = checkpoints_of(self._run) / f"{self._saving}{suffix}"
        write_checksums(folder, [x for x in folder.iterdir() if x.name in _ITEMS])

    def check(self) -> None:
        """Raises any error from the background save."""
        with self._writing():
            self._manager.check_for_errors()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        failure = f"cannot save checkpoint {self._saving} in {self._run.path}"
        fix = "the earlier ones are whole, so make room there, and the same command resumes"
        return explained(failure, fix, OSError, ValueError)  # TensorStore raises ValueError.

    def restore(self, step: int, abstract: TrainState) -> TrainState:
        """Restores a state with the shardings of `abstract`, whichever devices saved it."""
        trees = _items(abstract._replace(frozen={}))
        items = {name: ocp.args.StandardRestore(tree) for name, tree in trees.items()}
        with reading(self._run, step, _items(abstract), all_hosts=True):
            read = self._manager.restore(step, args=ocp.args.Composite(**items))
            frozen = self._restore_frozen(step, abstract.frozen) if abstract.frozen else {}
        optional: Any = {name: read.get(name) or {} for name in ("ema", "base")}
        return TrainState(params=read["raw"], frozen=frozen, **optional, **read["progress"])

    def _restore_frozen(self, step: int, wanted: Mapping[str, Any]) -> Params:
        """Reads only `wanted`. Older checkpoints also have a copy of LoRA's base in this item."""
        targets = ocp.checkpoint_utils.construct_restore_args(wanted)
        args = ocp.args.PyTreeRestore(wanted, targets, partial_restore=True)
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
            return reader.restore(checkpoints_of(self._run) / str(step) / "frozen", args)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is not None and jax.process_count() > 1:  # A save might wait for a dead host.
            return
        with contextlib.suppress(InputError) if kind else contextlib.nullcontext(), self._writing():
            self._manager.close()
