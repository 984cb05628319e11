"""Adds the settings of a user's objective, noise schedule, data source and task to the config."""

import inspect
from collections.abc import Mapping
from typing import Any

from mdlm.configs import base
from mdlm.core.config import PLUGIN_FIELDS, complete, flatten, typed
from mdlm.core.errors import InputError, located, suggest
from mdlm.core.plugins import is_plugin, load_plugin, parameters_of
from mdlm.objectives.base import SUPPLIED
from mdlm.objectives.choose import objective_class


def plugin_fields(fields: Mapping[str, Any], typed_as: Mapping[str, Any]) -> dict[str, Any]:
    """Imports the code that `fields` name, and returns the checked values of all its settings.

    A setting is a parameter of the user's class or function. `typed_as` has the overrides as they
    were given, before any was parsed as a number.
    """
    defaults, found = flatten(base.get_config()), {}
    for section, name_field in PLUGIN_FIELDS.items():
        if not is_plugin(name := fields.get(name_field, "")):
            continue
        with located(name_field):
            declared = _declared(section, name)
        for field in fields.keys() - defaults.keys() - declared.keys() - _DERIVED:
            if field.startswith(f"{section}."):
                fix = suggest(field, declared) if declared else "leave it out"
                raise InputError(f"{name} has no setting {field!r}; {fix}")
        for field, default in declared.items():
            # The class's default replaces ours, but not a value that a recipe or a user chose.
            chosen = field in typed_as or fields.get(field) != defaults.get(field)
            if field in defaults and (chosen or default is inspect.Parameter.empty):
                continue
            if field not in fields and default is inspect.Parameter.empty:
                raise InputError(f"{name} has no default for {field}; set --config.{field}")
            value = fields[field] if chosen else default
            value = typed_as.get(field, value) if isinstance(default, str) else value
            found[field] = typed(field, value, defaults.get(field, default))
    if is_plugin(fields.get("objective.name", "")):
        # Loading a checkpoint never imports the objective, so the config keeps what it must know.
        config = complete({**fields, **found})
        objective = objective_class(config)
        found["objective.noise"] = objective.noise
        found["objective.abilities"] = sorted(objective.abilities(config))
    return found


_DERIVED = {"objective.noise", "objective.abilities"}
_STORABLE = bool, int, float, str, tuple, list, type(None)


def _declared(section: str, name: str) -> dict[str, Any]:
    """Returns the plugin's settings as config fields, with their defaults."""
    plugin = load_plugin(name)
    parameters = parameters_of(plugin)
    if section == "schedule" and not inspect.isclass(plugin):
        parameters = dict([*parameters.items()][1:])  # The first is the time.
    supplied = {"objective": SUPPLIED, "task": ("config",)}.get(section, ())
    return {
        f"{section}.{parameter}": default
        for parameter, default in parameters.items()
        if parameter not in supplied
        and (default is inspect.Parameter.empty or isinstance(default, _STORABLE))
    }
