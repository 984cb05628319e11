"""A sampler: a stack of rules, with the block size and the step budget that they share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from .draw import Draw
from .rule import Rule
from .settings import Settings, setting
from .stops import StopLast


class Sampler(Settings):
    """What the loop runs. Make one with `Sampler.of`."""

    rules: tuple[Rule, ...] = ()
    # S. Rules with a schedule finish in S steps, and for the others it is the step cap. 0 gives
    # one step per editable position.
    steps: int = setting(0, low=0)
    block_size: int = setting(0, low=0)  # 0 decodes all editable positions as one block.

    @classmethod
    def of(cls, *rules: Rule, **settings: Any) -> "Sampler":
        """Stacks `rules`. `settings` are their own fields, or shared ones such as `temperature`."""
        if sum(rule.commits for rule in rules) != 1:
            raise ValueError("a sampler needs exactly one rule with a `commit` hook")
        stack = (Draw(), StopLast(), *rules)
        if unknown := settings.keys() - _values([cls(), *stack]).keys():
            raise ValueError(f"no rule has the setting {min(unknown)!r}; remove it")
        return _updated(cls(rules=tuple(_updated(rule, settings) for rule in stack)), settings)

    def settings(self) -> dict[str, Any]:
        return _values([self, *self.rules])


def _values(parts: Sequence[Any]) -> dict[str, Any]:
    return {name: value for part in parts for name, value in vars(part).items() if name != "rules"}


def _updated(part: Any, settings: dict[str, Any]) -> Any:
    return dataclasses.replace(part, **{k: v for k, v in settings.items() if k in vars(part)})
