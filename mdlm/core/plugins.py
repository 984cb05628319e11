"""Loads user code that is named as `module:function` or `file.py:function`."""

import contextlib
import functools
import importlib
import inspect
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mdlm.core.errors import InputError, describe

_PACKAGE = str(Path(__file__).parents[1])


@contextlib.contextmanager
def users_code(name: str) -> Iterator[None]:
    """Converts any exception raised inside to an `InputError` that blames `name`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        libraries = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), _PACKAGE, "<"
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            f" at {x.filename}:{x.lineno}" for x in frames if not x.filename.startswith(libraries)
        ]
        where = lines[-1] if lines else ""
        raise InputError(f"{name} failed with {describe(error)}{where}; mend it") from error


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
        raise InputError(
            f"{module} has no function or class {name!r}; check the name after the colon"
        )
    return function


def is_plugin(name: str) -> bool:
    """Returns whether a config value names a user's code, and not something built in."""
    return ":" in name


def load_plugin(spec: str) -> Any:
    """Like `load_function`, but runs a file only once for as long as its text stays the same."""
    path = Path(spec.rpartition(":")[0])
    return _loaded(spec, path.read_bytes()) if path.is_file() else load_function(spec)


@functools.cache
def _loaded(spec: str, text: bytes) -> Any:
    return load_function(spec)


def parameters_of(factory: Any) -> dict[str, Any]:
    """Returns the named parameters of a class or a function, with their defaults."""
    parameters = inspect.signature(factory).parameters.values()
    return {
        x.name: x.default for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
    }


def construct(factory: Any, values: Mapping[str, Any]) -> Any:
    """Calls a class or a function with those of `values` that it has parameters for."""
    return factory(**{name: values[name] for name in parameters_of(factory) if name in values})
