"""One method a file. A file's name is the sampler's name, and its class is that name capitalised."""

import importlib
import pkgutil

from ..rule import Rule


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def named(name: str) -> type[Rule]:
    return getattr(importlib.import_module(f".{name}", __name__), name.capitalize())
