"""The built-in sampling methods, one per file. The sampler `klass` is `Klass` in `klass.py`."""

import importlib
import pkgutil

from ..rule import Rule


def names() -> list[str]:
    """Returns the names of the built-in rules."""
    return [module.name for module in pkgutil.iter_modules(__path__)]


def named(name: str) -> type[Rule]:
    """Returns the class of the built-in rule `name`, which is one of `names()`."""
    return getattr(importlib.import_module(f".{name}", __name__), name.capitalize())
