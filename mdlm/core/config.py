"""Reads ml-collections files, and applies `a.b=value` overrides."""

import ast
import inspect
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from mdlm.configs import base, recipe_names
from mdlm.core.errors import InputError, suggest
from mdlm.core.plugins import is_plugin, load_module, users_code

# `require(holds, field, fix)` raises an error unless `holds`, telling the user to set `field` to
# `fix`.
Require = Callable[[object, str, str], None]

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", tuple: "a tuple"}
_KINDS[str] = "text"
# The section that holds the settings of a user's code, and the field that names that code.
PLUGIN_FIELDS = {
    "objective": "objective.name",
    "schedule": "objective.schedule",
    "source": "data.source",
    "task": "data.kind",
}


def parse_value(text: str) -> Any:
    """Parses a Python literal, `true`, `false` or `none`. Any other text is returned as it is."""
    try:
        return ast.literal_eval(text.capitalize() if text.isalpha() else text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def parse_values(overrides: Mapping[str, str]) -> dict[str, Any]:
    return {name: parse_value(text) for name, text in overrides.items()}


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config as `{"a.b": value}`, with values converted to JSON types."""
    return traverse_util.flatten_dict(json.loads(ConfigDict(config).to_json()), sep=".")


def read_config_file(module: str, variant: str) -> dict[str, Any]:
    """Calls the `get_config` of a module or a Python file, and returns the flattened result."""
    if module.endswith(".py") and not Path(module).is_file():
        raise InputError(f"the config file {module} does not exist; check the path")
    names = load_module(module)
    get_config = names.get("get_config")
    if not callable(get_config):
        raise InputError(f"{module} has no get_config(); add one that returns a ConfigDict")
    variants = names.get("VARIANTS", [variant] if inspect.signature(get_config).parameters else [])
    if variant and variant not in variants:
        fix = suggest(variant, variants) if variants else "leave it out"
        raise InputError(
            f"{module.removeprefix('mdlm.configs.')} has no variant {variant!r}; {fix}"
        )
    with users_code(module):
        return flatten(get_config(variant) if variant else get_config())


def recipe_fields(spec: str) -> dict[str, Any]:
    """Returns the flattened config of the recipe `name[:variant]` or `file.py[:variant]`."""
    name, _, variant = spec.partition(":")
    if not name.endswith(".py") and name not in recipe_names():
        raise InputError(f"unknown config {name!r}; {suggest(name, recipe_names())}")
    return read_config_file(name if name.endswith(".py") else f"mdlm.configs.{name}", variant)


def recipe_member(spec: str, member: str) -> Any:
    """Returns what a built-in recipe's module defines under that name, or None."""
    name = spec.partition(":")[0]
    return load_module(f"mdlm.configs.{name}").get(member) if name in recipe_names() else None


def override_fields(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Parses the overrides that are strings, except for those of string fields."""
    defaults = flatten(base.get_config())

    def parsed(field: str, value: Any) -> Any:
        if isinstance(value, str) and not isinstance(defaults.get(field), str):
            return parse_value(value)
        value = value.tolist() if hasattr(value, "tolist") else value
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return {field: parsed(field, value) for field, value in overrides.items()}


def complete(fields: Mapping[str, Any]) -> ConfigDict:
    """Builds a training config from flat fields, using the defaults for those left out."""
    values = {field: _tupled(value) for field, value in flatten(base.get_config()).items()}
    # A sampler checks its own settings' names, and so does training for a user's code.
    users = [x for x, field in PLUGIN_FIELDS.items() if is_plugin(str(fields.get(field, "")))]
    for field, value in fields.items():
        if field in values:
            values[field] = typed(field, value, values[field])
        elif field.startswith(tuple(f"{section}." for section in ("sampler", *users))):
            values[field] = _tupled(value)
        else:
            fix = suggest(field, values, otherwise="--print_config lists them all")
            raise InputError(f"unknown config field {field!r}; {fix}")
    sections = {field.rpartition(".")[0] for field in values}
    if clash := sections & values.keys():
        raise InputError(
            f"{min(clash)} is a section; set a field in it, as {min(clash)}.NAME=VALUE"
        )
    return ConfigDict(traverse_util.unflatten_dict(values, sep="."))


def _tupled(value: Any) -> Any:
    return tuple(map(_tupled, value)) if isinstance(value, list | tuple) else value


def typed(field: str, value: Any, default: Any) -> Any:
    """Returns `value` as the type of `default`. Without a default, any JSON value will do."""
    value, kind = _tupled(value), type(_tupled(default))
    whole = type(value) is float and value.is_integer()
    if kind not in _KINDS and type(value) in (*_KINDS, type(None)):
        return value
    if type(value) is kind or (kind is float and type(value) is int) or (kind is int and whole):
        return kind(value)
    raise InputError(f"{field} is {value!r}; set it to {_KINDS.get(kind, 'a number or text')}")
