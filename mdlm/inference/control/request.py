"""A request's constraints and guidance, and the sampling rules that implement them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from mdlm.core import arguments as kinds
from mdlm.core.errors import InputError, located
from mdlm.core.plugins import load_function, users_code
from mdlm.core.sizes import round_up_geometrically
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.control.expressions import Expression
from mdlm.inference.prompts import Template
from mdlm.sampling import Rule, Sampler
from mdlm.sampling.constraint import Constraint
from mdlm.sampling.guidance import Bias, Classifier, Guidance

_TOKEN = kinds.TEXT | kinds.WHOLE
_KINDS = {
    **dict.fromkeys(["regex", "negative_prompt"], kinds.TEXT | kinds.NONE),
    **dict.fromkeys(["guidance_scale", "classifier_scale"], kinds.NUMBER),
    "json_schema": kinds.instance("a dict", Mapping) | kinds.NONE,
    "classifier": kinds.FUNCTION | kinds.TEXT | kinds.NONE,
    "ban": kinds.TEXT | kinds.list_of("a list of tokens or ids", _TOKEN),
    "logit_bias": kinds.dict_of("a dict from tokens or ids to numbers", _TOKEN, kinds.NUMBER),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Controls:
    """Constraints and guidance, named as their flags are. A token is given by its text or id."""

    regex: str | None = None
    json_schema: Any = None
    guidance_scale: float = 0.0
    negative_prompt: str | None = None
    classifier: str | Callable[..., Any] | None = None
    classifier_scale: float = 1.0
    ban: str | Sequence[str | int] = ()
    logit_bias: Mapping[str | int, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def taken_from(cls, settings: dict[str, Any]) -> "Controls":
        names = {field.name for field in dataclasses.fields(cls)} & settings.keys()
        given = {name: settings.pop(name) for name in names}
        return cls(**{name: value for name, value in given.items() if value is not None})

    def to_json(self) -> dict[str, Any]:
        """Returns the fields for JSON. The biases become pairs, since keys cannot be integers."""
        return dataclasses.asdict(self) | {"logit_bias": [*self.logit_bias.items()]}

    def __post_init__(self) -> None:
        for name, kind in _KINDS.items():
            kind.check(name, getattr(self, name))
        numbers = self.guidance_scale, self.classifier_scale, *self.logit_bias.values()
        _refuse_any(
            (not all(map(math.isfinite, numbers)), "a scale or a bias is not finite; use a number"),
            (self.guidance_scale < 0, "guidance_scale is negative; set it to 0 or more"),
            (
                self.regex is not None and self.json_schema is not None,
                "regex and json_schema are each a whole constraint; keep one",
            ),
            (
                self.negative_prompt is not None and not self.guidance_scale,
                "a negative prompt acts through guidance; set guidance_scale above 0",
            ),
            (
                self.classifier is None and self.classifier_scale != 1,
                "classifier_scale has no classifier; name one as module:function",
            ),
        )

    def check(self, sampler: Sampler, template: Template, stop: Sequence[str | int]) -> None:
        """Raises `InputError` if the controls conflict with the sampler, template or stops."""
        constrained = self.regex is not None or self.json_schema is not None
        _refuse_any(
            (
                template.draft and (constrained or self.guidance_scale),
                "a draft has no prompt, and may not match; revise without a constraint or guidance",
            ),
            (
                constrained and any(isinstance(each, str) for each in stop),
                "a stop string would cut a match short; put it into the pattern",
            ),
            (
                constrained and sampler.approximate and not template.continues,
                f"cache={sampler.cache} hides the text between gaps from a constraint; drop it",
            ),
            (
                self.guidance_scale and template.free,
                "guidance needs fixed positions; give the gap's length, as in <mask:8>",
            ),
            (
                self.guidance_scale and sampler.committer.noise == "uniform",
                "a model of uniform noise knows no mask to hide a prompt with; leave out guidance",
            ),
        )

    @property
    def pattern(self) -> str | Expression | None:
        if self.json_schema is None:
            return self.regex
        from mdlm.inference.control.schemas import schema_pattern  # Slow to import.

        return schema_pattern(self.json_schema)


def _refuse_any(*problems: tuple[object, str]) -> None:
    for broken, message in problems:
        if broken:
            raise InputError(message)


class _Reward(NamedTuple):
    """A classifier's reward. It compares by value, so that `jit` compiles it only once."""

    function: Callable[..., Any]
    vocabulary: tuple[str, ...]

    def __call__(self, probs: Any) -> Any:
        with users_code("the classifier"):
            return jnp.reshape(self.function(probs, self.vocabulary), ()).astype(jnp.float32)


class PreparedControls:
    """`Controls` validated and prepared for one tokenizer, and for continuation or infilling."""

    def __init__(
        self,
        controls: Controls,
        tokenizer: Tokenizer,
        banned: Bool[np.ndarray, " V"],
        stops: Sequence[int],
        patterns: Sequence[str | Expression] = (),
        few_shapes: bool = False,
    ) -> None:
        """`patterns`, if given, hold a pattern for each prompt, in place of the controls' own."""
        self._controls, self._tokenizer, self._shared = controls, tokenizer, list[Rule]()
        self.banned = banned.copy()
        words = [controls.ban] if isinstance(controls.ban, str) else controls.ban
        self.banned[[self._token(word) for word in words]] = True
        if np.delete(self.banned, tokenizer.mask_id).all():
            raise InputError("every token is banned; allow one")
        if controls.logit_bias:
            bias = np.zeros(tokenizer.size, np.float32)
            bias[[*map(self._token, controls.logit_bias)]] = [*controls.logit_bias.values()]
            self._shared.append(Bias(bias=bias))
        if (function := controls.classifier) is not None:
            pieces = map(tokenizer.piece, range(tokenizer.size))
            vocabulary = tuple(piece.decode(errors="replace") for piece in pieces)
            with located("classifier"):
                function = load_function(function) if isinstance(function, str) else function
            reward: Any = _Reward(function, vocabulary)
            with users_code("the classifier's gradient"):
                jax.eval_shape(
                    jax.grad(reward), jax.ShapeDtypeStruct((32, len(vocabulary)), "float32")
                )
            self._shared.append(Classifier(scale=controls.classifier_scale, reward=reward))
        if controls.guidance_scale:
            self._shared.append(Guidance(scale=controls.guidance_scale))
        patterns = patterns or [x for x in [controls.pattern] if x is not None]
        self._matchers: list[Any] = []
        if patterns:
            from mdlm.inference.control.matching import Matcher

            made = {x: Matcher(x, tokenizer, stops, self.banned) for x in dict.fromkeys(patterns)}
            self._size = np.max([matcher.size for matcher in made.values()], axis=0).tolist()
            if few_shapes:
                self._size = [round_up_geometrically(size, 64) for size in self._size]
            self._matchers = [made[x] for x in (patterns if len(made) > 1 else patterns[:1])]
            own = () if len(made) > 1 else self._matchers[0].transitions(self._size)
            self._shared.append(Constraint(automaton=own))

    def matcher(self, index: int = 0) -> Any:
        """Returns the `Matcher` of a job's prompt, or None if there is no constraint."""
        return self._matchers[index % len(self._matchers)] if self._matchers else None

    def sampler(self, sampler: Sampler) -> Sampler:
        """Returns `sampler` with the rules that apply the controls."""
        try:
            return sampler.adding(*self._shared)
        except ValueError as error:
            raise InputError(str(error)) from None

    def row_settings(self, template: Template, index: int, slots: int) -> dict[str, Any]:
        """Returns what those rules need to know of one row, as settings of its request."""
        settings: dict[str, Any] = {}
        if self._controls.guidance_scale:
            settings["guidance.instead"] = instead = np.full(slots, -1, np.int32)
            instead[: len(template.tokens)] = template.unconditional(self._tokenizer)
        if matcher := self.matcher(index):
            settings["constraint.span"] = matcher.span(template, slots, self._size[0])
        if len(self._matchers) > 1:
            settings["constraint.automaton"] = matcher.transitions(self._size)
        return settings

    def _token(self, word: str | int) -> int:
        ids = self._tokenizer.encode_continuation(word) if isinstance(word, str) else [word]
        if len(ids) != 1:
            raise InputError(
                f"{word!r} is {len(ids)} tokens, {ids}; name one, by its text or its id"
            )
        if not 0 <= ids[0] < self._tokenizer.size:
            raise InputError(f"the id {word} is no token; use 0 to {self._tokenizer.size - 1}")
        return ids[0]
