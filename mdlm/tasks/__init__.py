"""Tasks. Each file defines one task's data, prompt format and scorers.

The file's name is the task's `data.kind`, and its `Task` class has the same name, capitalized.
"""

import importlib
import pkgutil

from ml_collections import ConfigDict

from mdlm.tasks._task import EvaluationRows, Request, Scorer, Source, Task, fingerprint

__all__ = ["EvaluationRows", "Request", "Scorer", "Source", "Task", "fingerprint"]


def names() -> list[str]:
    return [x.name for x in pkgutil.iter_modules(__path__) if not x.name.startswith("_")]


def named(name: str) -> type[Task]:
    return getattr(importlib.import_module(f".{name}", __name__), name.capitalize())


def task_of(config: ConfigDict) -> Task:
    return named(config.data.kind)(config)
