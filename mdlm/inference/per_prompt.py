"""Settings that are given as a list, with one value for each prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Shaped

from mdlm.core.errors import InputError, located
from mdlm.inference.control.request import Controls
from mdlm.sampling import Sampler

_CONTROLS = "regex", "json_schema"


class PerPrompt(NamedTuple):
    """Each field is empty, or has a value for every prompt of a job."""

    seeds: Sequence[int] = ()
    patterns: Sequence[str] = ()
    settings: Mapping[str, Shaped[np.ndarray, " N"]] = {}

    @classmethod
    def of(cls, lists: Mapping[str, Sequence[Any]], sampler: Sampler) -> "PerPrompt":
        """Checks the values of `lists`, for a `sampler` that was built with the first of each."""
        patterns = [
            _pattern(name, value, number)
            for name in lists.keys() & _CONTROLS
            for number, value in enumerate(lists[name], 1)
        ]
        others = lists.keys() - {"seed", "max_tokens", *_CONTROLS}
        settings = {name: _rule_values(name, lists[name], sampler) for name in sorted(others)}
        return cls(lists.get("seed", ()), patterns, settings)

    def settings_of(self, first: int, rows: int) -> dict[str, Any]:
        """Returns the settings of the batch that starts at prompt `first`."""
        batch = np.arange(first, first + rows)
        return {name: x.take(batch, mode="clip") for name, x in self.settings.items()}


def take_lists(options: dict[str, Any], count: int) -> dict[str, list[Any]]:
    """Returns the `options` that are lists, and puts the first value of each in its place."""
    lists = {k: x for k, x in options.items() if isinstance(x, list) and k != "ban" and count}
    for name, values in lists.items():
        if len(values) != count:
            raise InputError(
                f"{name} has {len(values)} values for {count} prompts; give one value, or a list "
                "with one for each prompt"
            )
        options[name] = values[0]
    return lists


def _pattern(name: str, value: Any, number: int) -> str:
    with located(f"prompt {number}"):
        if (pattern := Controls.taken_from({name: value}).pattern) is None:
            raise InputError(f"its {name} is None; give one for every prompt, or call twice")
    return pattern


def _rule_values(name: str, values: Sequence[Any], sampler: Sampler) -> Shaped[np.ndarray, " N"]:
    """Only a rule's traced number can differ between rows, since the rest shape the program."""
    shared = InputError(f"{name} must be the same for all prompts; give one value, or call twice")
    if not any(name in vars(rule) for rule in sampler.rules):
        raise shared
    checked = []
    for number, value in enumerate(values, 1):
        try:
            variant = sampler.updated(**{name: value})
        except ValueError as error:
            raise InputError(f"prompt {number}: {error}") from error
        checked.append(next(vars(rule)[name] for rule in variant.rules if name in vars(rule)))
        traced = any(leaf is checked[-1] for leaf in jax.tree.leaves(variant))
        if not traced or len({*map(jax.tree.structure, (variant, sampler))}) > 1:
            raise shared
    return np.asarray(checked, jax.dtypes.canonicalize_dtype(type(checked[0])))
