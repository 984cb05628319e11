"""From a sampler's name, a recipe's settings and the user's own to a `Sampler`."""

from collections.abc import Mapping
from typing import Any

from mdlm.config import read_config_file
from mdlm.errors import InputError, suggest
from mdlm.plugins import load_function, load_module, users_code
from mdlm.sampling import Rule, Sampler, rules


def resolve_sampler(
    spec: str | Rule | None, recipe: Mapping[str, Any], settings: Mapping[str, Any]
) -> Sampler:
    """Builds `name[:variant]`, `file.py[:variant]` or `module:function`; None is the recipe's own.

    Later settings win: the rule's defaults, the recipe's for all samplers, the recipe's for this
    one, the variant's, the file's, and `settings`.
    """
    if isinstance(spec, Rule):
        return _build(spec, type(spec).__name__, _shared(recipe), settings)
    spec = spec or recipe["name"]
    name, _, variant = spec.partition(":")
    if name in rules.names():
        rule = rules.named(name)()
        variants = rule.presets.keys() - {""}
        if variant and variant not in variants:
            fix = suggest(variant, variants) if variants else "leave it out"
            raise InputError(f"the sampler {name} has no variant {variant!r}; {fix}")
        preset = rule.presets[variant] if variant else {}
        return _build(rule, name, _shared(recipe), {**recipe.get(name, {}), **preset, **settings})
    if name.endswith(".py") and (not variant or _defines_config(name)):
        fields = read_config_file(name, variant)
        return resolve_sampler(fields.pop("name", None), recipe, {**fields, **settings})
    if not variant:
        raise InputError(f"unknown sampler {name!r}; {suggest(name, rules.names())}")
    with users_code(spec):
        rule = _load_rule_factory(name, spec)()
    if not isinstance(rule, Rule):
        raise InputError(f"{spec} gave a {type(rule).__name__}; return an mdlm.sampling.Rule")
    return _build(rule, spec, _shared(recipe), settings)


def check_recipe(recipe: Mapping[str, Any]) -> None:
    """Refuses a recipe's `sampler` section if any sampler that it mentions would not build."""
    sections = [name for name, value in recipe.items() if isinstance(value, Mapping)]
    for name in [None, *sections]:
        resolve_sampler(name, recipe, {})


def _defines_config(path: str) -> bool:
    return "get_config" in load_module(path)


def _load_rule_factory(module: str, spec: str) -> Any:
    try:
        return load_function(spec)
    except InputError as error:
        if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == module:
            fix = suggest(module, rules.names())
            raise InputError(f"{module!r} is neither a sampler nor a module; {fix}") from error
        raise


def _shared(recipe: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in recipe.items() if k != "name" and not isinstance(v, Mapping)}


def _build(rule: Rule, name: str, shared: Mapping[str, Any], own: Mapping[str, Any]) -> Sampler:
    try:
        known = Sampler.of(rule).settings()
        if misplaced := shared.keys() - (known.keys() - vars(rule).keys()):
            key = min(misplaced)
            raise ValueError(f"sampler.{key} is no shared setting; set sampler.NAME.{key}")
        if unknown := own.keys() - known.keys():
            raise ValueError(f"unknown setting {min(unknown)!r}; {suggest(min(unknown), known)}")
        return Sampler.of(rule, **{**rule.presets.get("", {}), **shared, **own})
    except ValueError as error:
        raise InputError(f"sampler {name}: {error}") from error
