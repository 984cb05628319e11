"""Loads user code that is named as `module:function` or `file.py:function`."""

import contextlib
import importlib
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mdlm.core.errors import InputError, describe


@contextlib.contextmanager
def users_code(name: str) -> Iterator[None]:
    """Converts any exception raised inside to an `InputError` that blames `name`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} failed with {describe(error)}; mend it") from error


def load_module(name: str) -> dict[str, Any]:
    """Imports a module or runs a Python file, and returns its global names."""
    if str(Path.cwd()) not in sys.path:  # Installed commands do not search it by default.
        sys.path.append(str(Path.cwd()))
    with users_code(f"loading {name}"):
        return runpy.run_path(name) if name.endswith(".py") else vars(importlib.import_module(name))


def optional_module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs the package {error.name}; run `pip install 'mdlm[{extra}]'`"
        ) from None


def load_function(spec: str) -> Any:
    module, _, name = spec.rpartition(":")
    if not module:
        raise InputError(f"{spec!r} names no function; write module:function")
    function = load_module(module).get(name)
    if not callable(function):
        raise InputError(f"{module} has no function {name!r}; check the name after the colon")
    return function
