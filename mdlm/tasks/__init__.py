"""Tasks. Each file defines one task's data, prompt format and scorers.

The file's name is the task's `data.kind`, and its `Task` class has the same name, capitalized.
"""

import importlib
import pkgutil

from ml_collections import ConfigDict

from mdlm.core.errors import InputError
from mdlm.core.plugins import construct, is_plugin, load_plugin, users_code
from mdlm.data.splits import split_of
from mdlm.tasks._task import EvaluationRows, Request, Scorer, Source, Task, fingerprint  # noqa: F401

__all__ = ["Task", "split_of"]


def names() -> list[str]:
    return [x.name for x in pkgutil.iter_modules(__path__) if not x.name.startswith("_")]


def named(name: str) -> type[Task]:
    return getattr(importlib.import_module(f".{name}", __name__), name.capitalize())


def task_of(config: ConfigDict, name: str = "") -> Task:
    """Returns the config's task, or the one in `name`. This imports a user's task."""
    if not is_plugin(name := name or config.data.kind):
        return named(name)(config)
    with users_code(name):
        task = construct(load_plugin(name), {**config.task, "config": config})
    if not isinstance(task, Task):
        raise InputError(f"{name} is no task; derive it from mdlm.tasks.Task")
    if task.fills_blanks or task.reads_files:  # Sampling would need its code to read a prompt.
        raise InputError(f"{name} has a prompt format of its own; move it into mdlm/tasks/")
    return task


def built_in_task(config: ConfigDict) -> Task:
    """Like `task_of`, but never imports a user's task, whose prompts are plain text anyway."""
    return Task(config) if is_plugin(config.data.kind) else task_of(config)
