"""Callbacks, which receive a run's metrics and samples, and the one for Weights & Biases."""

import contextlib
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from mdlm.core.config import flatten
from mdlm.core.errors import InputError, suggest
from mdlm.core.paths import Location, in_bucket
from mdlm.core.plugins import is_plugin, load_plugin, optional_module, users_code
from mdlm.core.writing import write_file
from mdlm.inference.results import Generation
from mdlm.parallel import hosts


class Callback:
    """Base class of training callbacks. Every method is optional, and runs on the first host only.

    Example:
        >>> import mdlm
        >>> class PrintLoss(mdlm.Callback):
        ...     def on_metrics(self, step, metrics):
        ...         print(step, metrics["loss"])
    """

    def on_start(self, config: ConfigDict, workdir: Location, step: int) -> None:
        """Runs before a job's first step. `step` is 0, or the step from which the job resumes."""

    def on_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Receives each line of `metrics.jsonl`."""

    def on_samples(self, step: int, samples: Sequence[Generation]) -> None:
        """Receives the samples of each validation."""

    def on_end(self) -> None:
        """Runs when the job ends, even if it failed or was stopped."""


class WeightsAndBiases(Callback):
    """Logs to Weights & Biases, which takes its settings from variables such as WANDB_PROJECT."""

    def __init__(self) -> None:
        self._wandb = optional_module("wandb", extra="wandb")

    def on_start(self, config: ConfigDict, workdir: Location, step: int) -> None:
        if not (stored := workdir / "wandb.id").exists():  # A resumed job continues the same run.
            write_file(stored, uuid.uuid4().hex)
        self._run = self._wandb.init(
            id=stored.read_text(),
            resume="allow",
            name=workdir.name,
            dir=None if in_bucket(workdir) else workdir,
            config=flatten(config),
            allow_val_change=True,
        )
        self._run.define_metric("*", step_metric="step")  # Its own counter could not go back.

    def on_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def on_samples(self, step: int, samples: Sequence[Generation]) -> None:
        table = self._wandb.Table(["prompt", "text"], [[x.prompt, x.text] for x in samples])
        self._run.log({"step": step, "samples": table})

    def on_end(self) -> None:
        self._run.finish()


def named_callbacks(names: str) -> list[Callback]:
    """Builds the callbacks that `train.callbacks` lists."""
    callbacks = []
    for name in filter(None, map(str.strip, names.split(","))):
        if name != "wandb" and not is_plugin(name):
            raise InputError(f"unknown callback {name!r}; {suggest(name, ['wandb'])}")
        with users_code(name):
            callbacks.append(load_plugin(name)() if is_plugin(name) else WeightsAndBiases())
        if not isinstance(callbacks[-1], Callback):
            raise InputError(f"{name} is no callback; derive it from mdlm.Callback")
    return callbacks


def notify(callbacks: Iterable[Callback], method: str, *arguments: Any) -> None:
    for callback in callbacks if hosts.is_first() else ():
        with users_code(f"the callback {type(callback).__name__}"):
            getattr(callback, method)(*arguments)


@contextlib.contextmanager
def started(callbacks: Sequence[Callback], *arguments: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            notify([callback], "on_start", *arguments)
            stack.callback(notify, [callback], "on_end")
        yield
