"""One method a file. The file's name is the sampler's, and capitalised it is the class's."""

import importlib
import pkgutil

from ..rule import Rule


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def named(name: str) -> type[Rule]:
    return getattr(importlib.import_module(f".{name}", __name__), name.capitalize())
