"""A sampler: a stack of rules, with the block size and the step budget that they share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from .denoiser import Denoiser, abilities
from .draw import Draw
from .rule import Rule
from .settings import Settings, setting
from .stops import StopLast

_LACKS = {
    "embeddings": "alters input embeddings, which this model does not take; use wino or remdm",
    "shadows": "needs shadow slots, which this model does not take; use asrd:pass or remdm",
    "reflect": "needs a model that was post-trained to predict the mask; train one with the "
    "recipe's :reflect variant, or use the training-free rule `revise`",
}


class Sampler(Settings):
    """What the loop runs. Make one with `Sampler.of`."""

    rules: tuple[Rule, ...] = ()
    # S. Rules with a schedule finish in S steps, and for the others it is the step cap. 0 gives
    # as many as the rules can need.
    steps: int = setting(0, low=0)
    block_size: int = setting(0, low=0)  # 0 decodes all editable positions as one block.

    @classmethod
    def of(cls, *rules: Rule, **settings: Any) -> "Sampler":
        """Stacks `rules`. `settings` are their own fields, or shared ones such as `temperature`."""
        stack = (Draw(), StopLast(), *cls.complete(rules))
        if unknown := settings.keys() - cls.setting_names(stack):
            raise ValueError(f"no rule has the setting {min(unknown)!r}; remove it")
        stack = tuple(_updated(rule, settings) for rule in stack)
        _check_stack(stack)
        return _updated(cls(rules=stack), settings)

    @staticmethod
    def complete(rules: Sequence[Rule]) -> list[Rule]:
        """One rule has to commit. If none of `rules` does, their first `drafter` joins them."""
        drafters = [rule.drafter for rule in rules if rule.drafter]
        return [*rules] if any(rule.commits for rule in rules) else [*drafters[:1], *rules]

    @classmethod
    def setting_names(cls, rules: Sequence[Rule]) -> set[str]:
        return set(_values([cls(), Draw(), StopLast(), *rules]))

    def settings(self) -> dict[str, Any]:
        return _values([self, *self.rules])

    @property
    def needs(self) -> frozenset[str]:
        return frozenset().union(*(rule.needs for rule in self.rules))

    @property
    def revises(self) -> bool:
        return any(rule.revises for rule in self.rules)

    @property
    def shadowing(self) -> int | None:
        """Which rule has the shadow slots."""
        return next((i for i, rule in enumerate(self.rules) if "shadows" in rule.needs), None)

    def budget(self, editable: Int[Array, ""]) -> Int[Array, ""]:
        per_position = 1 + sum(rule.extra_steps for rule in self.rules)
        return jnp.where(self.steps > 0, self.steps, per_position * editable)

    def check(self, denoiser: Denoiser) -> None:
        """Refuses a model that lacks what a rule needs."""
        for rule in self.rules:
            if lacking := rule.needs - abilities(denoiser):
                reason = _LACKS.get(min(lacking), f"needs a model with {min(lacking)}; use another")
                raise ValueError(f"{rule.name} {reason}")


def _check_stack(rules: Sequence[Rule]) -> None:
    names = [rule.name for rule in rules]
    committing = [rule.name for rule in rules if rule.commits]
    shadowing = [rule.name for rule in rules if "shadows" in rule.needs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} stands twice in the stack; name it once")
    if not committing:
        raise ValueError("no rule of the stack commits tokens; add one, such as threshold")
    if len(committing) > 1:
        raise ValueError(f"{' and '.join(committing)} each decide what to commit; keep one")
    if len(shadowing) > 1:
        raise ValueError(
            f"{' and '.join(shadowing)} each verify by the one set of shadow slots; keep one"
        )


def _values(parts: Sequence[Any]) -> dict[str, Any]:
    return {name: value for part in parts for name, value in vars(part).items() if name != "rules"}


def _updated(part: Any, settings: dict[str, Any]) -> Any:
    return dataclasses.replace(part, **{k: v for k, v in settings.items() if k in vars(part)})
