"""Finds a run's checkpoints, and reads the weights of one without the rest of its state."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from etils import epath
from jax.sharding import Mesh

from mdlm.checkpoints.checksums import verify_checksums
from mdlm.checkpoints.metrics import best_step, read_metrics
from mdlm.checkpoints.run_folder import Run
from mdlm.core.errors import InputError, explained, located, out_of_memory
from mdlm.core.paths import Location, in_bucket
from mdlm.core.progress import say_once
from mdlm.model import lora
from mdlm.model.config import ModelConfig
from mdlm.model.params import Params, abstract_params
from mdlm.parallel import hosts

Step = int | Literal["best"] | None  # None is the newest.


def checkpoints_of(run: Run) -> Location:
    return (run.path if in_bucket(run.path) else run.path.resolve()) / "checkpoints"


def saved_steps(run: Run) -> list[int]:
    """Returns the steps of finished checkpoints.

    Orbax marks a finished checkpoint in a bucket, and elsewhere renames its folder to the step.
    """
    paths = [path for path in checkpoints_of(run).glob("*") if path.name.isdecimal()]
    if in_bucket(run.path):
        from orbax.checkpoint.utils import is_checkpoint_finalized

        paths = [*filter(is_checkpoint_finalized, paths)]
    return sorted(int(path.name) for path in paths)


def chosen_step(run: Run, steps: list[int], step: Step) -> int:
    """Returns `step`, if it is among the saved `steps`. None is the newest."""
    if not steps:
        raise InputError(f"{run.path} has no checkpoint yet; train until the first is saved")
    if isinstance(step, str):
        return _best_saved(run, steps)
    if step is not None and step not in steps:
        raise InputError(f"{run.path} has no checkpoint of step {step}; choose from {steps}")
    return steps[-1] if step is None else step


def _best_saved(run: Run, steps: list[int]) -> int:
    lines = read_metrics(run)
    if (step := best_step(run, lines, steps)) is None:
        raise InputError(
            f"{run.path} has no checkpoint that validation ranked; choose from {steps}"
        )
    if (better := best_step(run, lines, range(steps[-1] + 1))) != step:
        say_once(f"Step {better} was better, but {step} is the best that {run.path} has kept.")
    return step


@contextlib.contextmanager
def reading(run: Run, step: int, items: Iterable[str], all_hosts: bool) -> Iterator[None]:
    """Verifies the checksums of a checkpoint's `items`, and explains any failure to read them.

    If `all_hosts` read together, only the first verifies the files.
    """
    folder = run.path / "checkpoints" / str(step)
    damage = f"checkpoint {step} of {run.path} is damaged"
    fix = "restore it from a copy, since the run has no earlier checkpoint"
    if earlier := [other for other in saved_steps(run) if other < step]:
        fix = f"use --step={earlier[-1]}, or move {folder} away to resume or start from that step"

    def verify() -> None:
        with explained(damage, fix), located(damage):
            verify_checksums(folder, items, fix)

    if all_hosts:
        hosts.from_first(verify)
    else:
        verify()
    larger = f"checkpoint {step} does not fit, so use more devices with --config.mesh.fsdp=0"
    with explained(damage, fix), out_of_memory(larger):
        yield


def stored_shapes(model: ModelConfig, dtype: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the shapes and dtypes in which to read the trained weights and any LoRA base.

    All are read as `dtype`. If that is empty, the trained weights stay in float32, as they are
    stored, and the base is read in the model's compute dtype.
    """
    trained, base = lora.split(model, abstract_params(model))
    trained = {name: x.update(dtype=dtype or x.dtype) for name, x in trained.items()}
    dtype = dtype or model.precision
    return trained, {name: x.update(dtype=dtype) for name, x in base.items()}


def read_weights(
    run: Run, step: Step, weights: str, mesh: Mesh | None = None, dtype: str = ""
) -> tuple[int, Params]:
    """Returns a step (None picks the newest) and its `ema` or `raw` weights, with any LoRA base."""
    import orbax.checkpoint as ocp  # It is slow to import, and a model folder does without it.

    # Only the first host lists the steps, since a run that is still training may add one meanwhile.
    steps = hosts.from_first(lambda: saved_steps(run)) if mesh else saved_steps(run)
    step = chosen_step(run, steps, step)
    trained, base = stored_shapes(run.model_config.on(mesh), dtype)
    items = {weights: trained} | ({"base": base} if base else {})
    folder, handler = checkpoints_of(run) / str(step), ocp.StandardCheckpointHandler()
    with ocp.Checkpointer(handler) as reader, reading(run, step, items, mesh is not None):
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
