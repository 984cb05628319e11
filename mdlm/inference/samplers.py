"""Builds a `Sampler` from its name, the recipe's settings and the user's settings."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mdlm.core.config import read_config_file
from mdlm.core.errors import InputError, suggest
from mdlm.core.plugins import load_function, load_module, users_code
from mdlm.sampling import Rule, Sampler, rules

Spec = str | Rule | Sequence[str | Rule] | None


class _Part(NamedTuple):
    rule: Rule
    settings: dict[str, Any]  # From the rule's recipe section and variant, or from its constructor.


def resolve_sampler(spec: Spec, recipe: Mapping[str, Any], settings: Mapping[str, Any]) -> Sampler:
    """Builds `name[:variant]` or `module:function`, a stack of those, or `file.py[:variant]`.

    A stack is joined by `+`, or is a list. None is the recipe's own sampler. Later settings win:
    the rule's defaults, the recipe's for all samplers, the recipe's for this rule, the variant's,
    the file's, and `settings`. The arguments of a `Rule` instance count as a variant's. A rule's
    own settings reach no other rule of the stack, but for its drafter.
    """
    spec = spec or recipe["name"]
    if isinstance(spec, str):
        path, _, variant = spec.partition(":")
        if path.endswith(".py") and (not variant or "get_config" in load_module(path)):
            fields = read_config_file(path, variant)
            return resolve_sampler(fields.pop("name", None), recipe, {**fields, **settings})
    items = spec.split("+") if isinstance(spec, str) else [spec] if isinstance(spec, Rule) else spec
    parts = [_part(item, recipe) for item in items]
    shared = {k: v for k, v in recipe.items() if k != "name" and not isinstance(v, Mapping)}
    try:
        return _stack(parts, shared, settings)
    except ValueError as error:
        name = "+".join(item if isinstance(item, str) else item.name for item in items)
        raise InputError(f"sampler {name}: {error}") from error


def is_built_in(spec: str) -> bool:
    """Returns whether `spec` names only our own rules, so that resolving it runs no other code."""
    return all(item.partition(":")[0] in rules.names() for item in spec.split("+"))


def check_recipe(recipe: Mapping[str, Any]) -> None:
    """Raises `InputError` if any sampler in a recipe's `sampler` section cannot be built."""
    sections = [name for name, value in recipe.items() if isinstance(value, Mapping)]
    for name in [None, *sections]:
        resolve_sampler(name, recipe, {})


def _part(item: str | Rule, recipe: Mapping[str, Any]) -> _Part:
    if isinstance(item, Rule):
        return _Part(item, item.explicit_fields())
    name, _, variant = item.partition(":")
    if name in rules.names():
        rule = rules.named(name)()
        variants = rule.presets.keys() - {""}
        if variant and variant not in variants:
            fix = suggest(variant, variants) if variants else "leave it out"
            raise InputError(f"the sampler {name} has no variant {variant!r}; {fix}")
        return _Part(rule, {**recipe.get(name, {}), **(rule.presets[variant] if variant else {})})
    if not variant:
        raise InputError(f"unknown sampler {name!r}; {suggest(name, rules.names())}")
    try:
        factory = load_function(item)
    except InputError as error:
        if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == name:
            fix = suggest(name, rules.names())
            raise InputError(f"{name!r} is neither a sampler nor a module; {fix}") from error
        raise
    with users_code(item):
        rule = factory()
    if not isinstance(rule, Rule):
        raise InputError(f"{item} gave a {type(rule).__name__}; return an mdlm.sampling.Rule")
    return _Part(rule, rule.explicit_fields())


def _stack(parts: list[_Part], shared: Mapping[str, Any], settings: Mapping[str, Any]) -> Sampler:
    stack = Sampler.complete([part.rule for part in parts])
    if misplaced := shared.keys() - Sampler.setting_names([]):
        key = min(misplaced)
        raise ValueError(f"sampler.{key} is no shared setting; set sampler.NAME.{key}")
    common = Sampler.setting_names([])  # These apply to every rule, as the temperature does.
    defaults: dict[str, Any] = {}
    chosen: dict[str, Any] = {}
    for rule, values in parts:
        preset = rule.presets.get("", {})
        defaults |= {key: value for key, value in preset.items() if key in common}
        chosen |= {key: value for key, value in values.items() if key in common}
        shared = {key: value for key, value in shared.items() if key not in rule.unused}
        owners = [rule, rule.drafter] if rule.drafter else [rule]
        _check_names(values, Sampler.setting_names(owners))
        for index, member in enumerate(stack):
            if any(member is owner for owner in owners):
                own = {
                    k: v for k, v in (preset | values).items() if k in vars(member).keys() - common
                }
                stack[index] = dataclasses.replace(member, **own) if own else member
    _check_names(settings, Sampler.setting_names(stack))
    return Sampler.of(*stack, **{**defaults, **shared, **chosen, **settings})


def _check_names(settings: Mapping[str, Any], known: set[str]) -> None:
    if unknown := settings.keys() - known:
        raise ValueError(f"unknown setting {min(unknown)!r}; {suggest(min(unknown), known)}")
