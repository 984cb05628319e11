"""Settings that are given as a list, with one value for each prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Shaped

from mdlm.core.errors import InputError, located
from mdlm.inference.control.expressions import Expression
from mdlm.inference.control.request import Controls
from mdlm.sampling import Sampler

_PATTERNS = "regex", "json_schema"
_SEQUENCES = "stop", "ban"  # One value of these is already a list.

Lists = Mapping[str, Sequence[Any]]


class PerPrompt(NamedTuple):
    """The settings that differ within a batch. Each is empty, or has a value for every prompt."""

    seeds: Sequence[int] = ()
    patterns: Sequence[str | Expression] = ()
    stops: Sequence[Sequence[str | int]] = ()
    settings: Mapping[str, Shaped[np.ndarray, " N"]] = {}

    @classmethod
    def of(cls, lists: Lists, sampler: Sampler) -> "PerPrompt":
        """Checks the values of `lists`, for a `sampler` that was built with the first of each."""
        patterns: list[Any] = []
        for name in lists.keys() & _PATTERNS:
            for number, value in enumerate(lists[name], 1):
                with located(f"prompt {number}"):
                    patterns.append(Controls.taken_from({name: value}).pattern)
        others = sorted(lists.keys() - {"seed", "max_tokens", "stop", *_PATTERNS})
        settings: Any = {name: _traced_values(name, lists[name], sampler) for name in others}
        stops = [[x] if isinstance(x, str) else x for x in lists.get("stop", ())]
        return cls(lists.get("seed", ()), patterns, stops, settings)

    def settings_of(self, first: int, rows: int) -> dict[str, Any]:
        """Returns the settings of the batch that starts at prompt `first`."""
        batch = np.arange(first, first + rows)
        return {name: x.take(batch, mode="clip") for name, x in self.settings.items()}


def find_lists(options: Mapping[str, Any], count: int) -> dict[str, list[Any]]:
    """Returns the `options` that have a value for each of `count` prompts."""
    lists = {
        name: x
        for name, x in options.items()
        if isinstance(x, list)
        and count
        and (name not in _SEQUENCES or any(isinstance(each, list | tuple) for each in x))
    }
    for name, values in lists.items():
        if len(values) != count:
            raise InputError(
                f"{name} has {len(values)} values for {count} prompts; give one value, or a list "
                "with one for each prompt"
            )
    return lists


def shared_by_a_batch(lists: Lists, sampler: Sampler, controls: Controls) -> str | None:
    """Returns a name in `lists` that shapes the compiled program, so rows cannot differ in it."""
    constrained = controls.regex is not None or controls.json_schema is not None

    def may_differ(name: str) -> bool:
        if name in _PATTERNS:
            return None not in lists[name]
        if name == "stop":  # A pattern's automaton includes the stop tokens.
            return not constrained
        return (
            name in ("seed", "max_tokens") or _traced_values(name, lists[name], sampler) is not None
        )

    return next((name for name in sorted(lists) if not may_differ(name)), None)


def _traced_values(
    name: str, values: Sequence[Any], sampler: Sampler
) -> Shaped[np.ndarray, " N"] | None:
    """Returns the checked values of `steps` or of a rule's traced number, and otherwise None."""
    if name != "steps" and not any(name in vars(rule) for rule in sampler.rules):
        return None
    checked = []
    for number, value in enumerate(values, 1):
        try:
            variant = sampler.updated(**{name: value})
        except ValueError as error:
            raise InputError(f"prompt {number}: {error}") from error
        checked.append(next(vars(x)[name] for x in (variant, *variant.rules) if name in vars(x)))
        traced = any(leaf is checked[-1] for leaf in jax.tree.leaves(variant))
        if not traced or len({*map(jax.tree.structure, (variant, sampler))}) > 1:
            return None
    return np.asarray(checked, jax.dtypes.canonicalize_dtype(type(checked[0])))
