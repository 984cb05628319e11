"""The `Sampler`, which combines rules with the block size and step budget that they share."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

from jaxtyping import Array, Int

from .constraint import Constraint
from .denoiser import Denoiser, abilities, noise
from .draw import Draw
from .rule import Rule
from .settings import Settings, setting
from .stops import StopLast

_LACKS = {
    "embeddings": "alters input embeddings, which this model does not take; use wino or remdm",
    "shadows": "needs shadow slots, which this model does not take; use asrd:pass or remdm",
    "reflect": "needs a model that was post-trained to predict the mask; train one with the "
    "recipe's :reflect variant, or use the training-free rule `revise`",
    "next_token": "needs a model that predicts the next token; train one with text:ar or "
    "text:hybrid",
    "reordering": "needs a model that was trained with its masks last; train one with text:wedlm",
    "edit": "needs a model that was post-trained to expand and delete; train one with text:edit, "
    "or use another sampler, which searches a free gap's lengths",
    "posterior": "needs a model that was trained by cross-entropy, as in the recipe's :gemma "
    "variant; use `uniform`",
}
# For each kind of noise: what the model was trained to do, and a sampler that suits it.
_NOISES = {
    "mask": ("to fill masks", "confidence"),
    "uniform": ("to mend uniform noise", "uniform"),
    "none": ("only to predict the next token", "ar"),
}
_APPROXIMATE_BLOCK = 32  # Fast-dLLM's block size.
_BLOCK_BUCKET = 32  # Block sizes up to the same multiple of this share a compiled program.


class Sampler(Settings):
    """A stack (ordered tuple) of rules and their shared settings. Build one with `Sampler.of`.

    Attributes:
        steps: The step budget S. Rules with a schedule finish in S steps, and for the others it is
            a cap. 0 allows as many steps as the rules can need.
        block_size: The editable positions per block. 0 decodes them all as one block.
        cache: "auto" uses the exact KV cache of a block model, and no cache for other models. "off"
            uses none. "prefix" and "dual" are Fast-dLLM's approximate caches.
    """

    rules: tuple[Rule, ...] = ()
    steps: int = setting(0, low=0)
    block_size: int = setting(0, low=0)
    cache: str = setting("auto", choices=["auto", "off", "prefix", "dual"])
    # Derived: the block size of an approximate cache. It is static because it fixes shapes.
    cached_block: int = setting(0, static=True)
    # Derived: `block_size` rounded up if all rules have a `block_span`, and otherwise 0.
    block_slots: int = setting(0, static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["cached_block"] = self.approximate * (self.block_size or _APPROXIMATE_BLOCK)
        slots = self.block_size + -self.block_size % _BLOCK_BUCKET
        vars(self)["block_slots"] = slots if self.block_span else 0

    @classmethod
    def of(cls, *rules: Rule, **settings: Any) -> "Sampler":
        """Builds a sampler from `rules`, and checks that they can be combined.

        Args:
            *rules: The rules, in the order in which their hooks run. Exactly one must commit
                tokens. If none does, the first `drafter` among them is added.
            **settings: Values for the rules' own fields, or for the shared settings `steps`,
                `block_size`, `cache`, `temperature`, `top_k`, `top_p` and `stop_last`.

        >>> from mdlm.sampling import rules
        >>> sampler = Sampler.of(rules.named("threshold")(), threshold=0.8, block_size=32)
        >>> sampler.committer.threshold, sampler.block_size
        (0.8, 32)
        """
        stack = (Draw(), StopLast(), *cls.complete(rules))
        if unknown := settings.keys() - cls.setting_names(stack):
            raise ValueError(f"no rule has the setting {min(unknown)!r}; remove it")
        stack = tuple(_updated(rule, settings) for rule in stack)
        sampler = _updated(cls(rules=stack), settings)
        _check_stack(stack)
        _check_settings(sampler)
        return sampler

    def adding(self, *rules: Rule) -> "Sampler":
        """Returns a copy with `rules` added. A `Constraint` replaces `Draw`, with its settings."""
        stack = [*self.rules]
        for rule in rules:
            if isinstance(rule, Constraint):
                stack[0] = dataclasses.replace(rule, **vars(self.draw))
            else:
                stack.append(rule)
        _check_stack(stack)
        return dataclasses.replace(self, rules=tuple(stack))

    def updated(self, **settings: Any) -> "Sampler":
        """Returns a copy with new values for its own fields and its rules'."""
        rules = tuple(_updated(rule, settings) for rule in self.rules)
        return _updated(self, settings | {"rules": rules})

    def overridden(self, settings: Mapping[str, Any]) -> "Sampler":
        """Returns the sampler with the `settings` of some `Requests`, which may be traced."""

        def rule_with(rule: Rule) -> Rule:
            own = {name.removeprefix(f"{rule.name}."): x for name, x in settings.items()}
            return rule.unchecked(**{name: x for name, x in own.items() if name in vars(rule)})

        steps = settings.get("steps", self.steps)
        return self.unchecked(rules=tuple(map(rule_with, self.rules)), steps=steps)

    @staticmethod
    def complete(rules: Sequence[Rule]) -> list[Rule]:
        """Returns `rules`, preceded by their first `drafter` if none of them commits tokens."""
        drafters = [rule.drafter for rule in rules if rule.drafter]
        return [*rules] if any(rule.commits for rule in rules) else [*drafters[:1], *rules]

    @classmethod
    def setting_names(cls, rules: Sequence[Rule]) -> set[str]:
        return set(_values([cls(), Draw(), StopLast(), *rules]))

    def settings(self) -> dict[str, Any]:
        """Returns all settings by name. If two rules disagree, the earlier is `RULE.NAME`."""
        values = _values([self, *self.rules])
        for rule in self.rules:
            for name, value in _values([rule]).items():
                if isinstance(value, int | float | str) and value != values[name]:
                    values[f"{rule.name}.{name}"] = value
        return values

    def describe(self) -> dict[str, Any]:
        """Returns the rule names and the settings, as reports record them."""
        return {"rules": [type(rule).__name__ for rule in self.rules], "settings": self.settings()}

    @property
    def draw(self) -> Draw:
        return cast(Draw, self.rules[0])

    @property
    def calls(self) -> int:
        return math.prod(rule.calls for rule in self.rules)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset().union(*(rule.needs for rule in self.rules))

    @property
    def revises(self) -> bool:
        return any(rule.revises for rule in self.rules)

    @property
    def block_span(self) -> int:
        """How many blocks the rules read, from the current one on. 0 is the whole window."""
        spans = [rule.block_span * ("block_span" in vars(type(rule))) for rule in self.rules]
        return max(spans, default=0) if all(spans) else 0

    @property
    def alters_probabilities(self) -> bool:
        """Whether the rules may act on a distribution other than the model's."""
        return any(
            rule.has("wrap", "steer")
            or (rule.has("propose") and vars(type(rule)).get("alters_probabilities", True))
            for rule in self.rules
        )

    @property
    def shadowing(self) -> int | None:
        """The index of the rule that uses shadow slots, if there is one."""
        return next((i for i, rule in enumerate(self.rules) if "shadows" in rule.needs), None)

    @property
    def approximate(self) -> bool:
        return self.cache in ("prefix", "dual")

    def caches_exactly(self, denoiser: Denoiser) -> bool:
        """Returns whether each pass computes only new tokens, and reads the rest from a cache."""
        by_blocks = "blocks" in abilities(denoiser) and self.committer.loop != "editing"
        return by_blocks and self.cache != "off"

    @property
    def committer(self) -> Rule:
        return next(rule for rule in self.rules if rule.commits)

    def most_steps(self, editable: Int[Array, ""]) -> Int[Array, ""]:
        return editable * (1 + sum(rule.extra_steps for rule in self.rules))

    def check(self, denoiser: Denoiser) -> None:
        """Raises a `ValueError` if the model lacks something that a rule or the cache needs."""
        able, (trained, fitting) = abilities(denoiser), _NOISES[noise(denoiser)]
        for rule in reversed(self.rules):  # Report the user's rule before its drafter.
            if rule.noise and not rule.accepts(denoiser):
                raise ValueError(
                    f"{rule.name} needs a model that was trained {_NOISES[rule.noise][0]}, and "
                    f"this one was trained {trained}; use `{fitting}`"
                )
            if lacking := rule.needs - able:
                reason = _LACKS.get(min(lacking), f"needs a model with {min(lacking)}; use another")
                raise ValueError(f"{rule.name} {reason}")
        if self.approximate and ("blocks" in able or "cache" not in able):
            cause = "has an exact one" if "blocks" in able else "takes none"
            raise ValueError(f"cache={self.cache} is approximate, and this model {cause}; drop it")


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
    chosen = next(rule for rule in rules if rule.commits)
    constrained = isinstance(rules[0], Constraint)
    for rule in [*rules[:constrained], *rules[2:]]:  # Skips `Draw` and `StopLast`.
        if rule is not chosen and chosen.loop and chosen.loop not in rule.other_loops:
            raise ValueError(
                f"{chosen.name} has a loop of its own, without {rule.name}; leave that out, or use "
                "a sampler such as confidence"
            )
    for rule in rules[2:]:
        if constrained and (rule.replaces or rule.has("propose")):
            raise ValueError(
                f"{rule.name} chooses tokens of its own, which may break the constraint; use a "
                "sampler that only commits and remasks"
            )
        if rule.noise not in (None, chosen.noise):
            raise ValueError(f"{chosen.name} and {rule.name} remove other noise; keep one")


def _check_settings(sampler: Sampler) -> None:
    chosen, defaults = sampler.committer, Sampler()
    for name in (*chosen.unused, *["cache"] * (sampler.approximate and chosen.noise == "uniform")):
        if (value := getattr(sampler, name)) != getattr(defaults, name):
            raise ValueError(f"{chosen.name} cannot take {name}={value}; leave it out")


def _values(parts: Sequence[Any]) -> dict[str, Any]:
    items = (item for part in parts for item in vars(part).items())
    derived = "rules", "cached_block", "block_slots", "gaps"
    return {name: value for name, value in items if name not in derived}


def _updated(part: Any, settings: dict[str, Any]) -> Any:
    return dataclasses.replace(part, **{k: v for k, v in settings.items() if k in vars(part)})
