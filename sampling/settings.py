"""Frozen, validated dataclasses whose numbers are traced, so that a sweep compiles once."""

import dataclasses
import math
import numbers
from collections.abc import Iterable
from typing import Any, dataclass_transform

import jax


def setting(
    default: Any,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    choices: Iterable[str] = (),
    static: bool = False,
) -> Any:
    """Declares a field of a `Rule`, whose value is validated on construction.

    Args:
        default: The default value, which also sets the type. None declares an optional float.
        low: The smallest allowed number.
        high: The largest allowed number.
        choices: The allowed values of a string.
        static: Whether the value is a compile-time constant, as a number that fixes a shape must
            be. Strings are always static.

    >>> from mdlm.sampling import Rule
    >>> class Cautious(Rule):
    ...     threshold: float = setting(0.9, low=0, high=1)
    >>> Cautious(threshold=2)
    Traceback (most recent call last):
    ValueError: threshold is 2; set it to a number from 0 to 1
    """
    metadata = {"low": low, "high": high, "choices": tuple(choices), "static": static}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Base class that makes each subclass a frozen dataclass and a pytree. See `setting`."""

    __slots__ = ("_given",)  # A slot, so that `vars` holds only the fields.

    def __new__(cls, *_: Any, **fields: Any) -> Any:
        self = super().__new__(cls)
        object.__setattr__(self, "_given", frozenset(fields))
        return self

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), self.explicit_fields()  # A copy keeps the same explicit fields.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def explicit_fields(self) -> dict[str, Any]:
        """Returns the fields that were passed to the constructor."""
        given = getattr(self, "_given", vars(self))
        return {name: value for name, value in vars(self).items() if name in given}

    def unchecked(self, **fields: Any) -> Any:
        """Returns a copy with other values, which are not validated and so may be tracers."""
        other = object.__new__(type(self))
        vars(other).update(vars(self) | fields)
        return other

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(cls, frozen=True, kw_only=True))  # type: ignore[arg-type]
        static = [f.name for f in fields if isinstance(f.default, str) or f.metadata.get("static")]
        traced = [f.name for f in fields if f.name not in static]

        def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(self, n) for n in traced], tuple(getattr(self, n) for n in static)

        def unflatten(fixed: tuple[Any, ...], leaves: Iterable[Any]) -> Any:
            self = object.__new__(cls)  # Skips validation, which tracers would fail.
            vars(self).update(zip([*static, *traced], [*fixed, *leaves], strict=True))
            return self

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            vars(self)[field.name] = _checked(field, getattr(self, field.name))


def _checked(field: dataclasses.Field, value: Any) -> Any:
    """Validates `value` and casts it to the default's type, since another type would recompile."""
    kind = float if field.default is None else type(field.default)
    low, high = field.metadata.get("low", -math.inf), field.metadata.get("high", math.inf)
    if kind not in (str, bool, int, float) or (value is None and field.default is None):
        return value
    if kind is str:
        choices = field.metadata.get("choices")
        valid = value in choices if choices else isinstance(value, str)
        expected = f"one of {', '.join(choices)}" if choices else "text"
    elif kind is bool:
        valid, expected = isinstance(value, bool), "true or false"
    else:
        valid = isinstance(value, numbers.Integral if kind is int else numbers.Real)
        valid = valid and low <= value <= high and abs(value) < 2**31
        expected = "a whole number" if kind is int else "a number"
        if high < math.inf:
            expected += f" from {low} to {high}"
        elif low > -math.inf:
            expected += f" of {low} or more"
    if not valid:
        raise ValueError(f"{field.name} is {value!r}; set it to {expected}")
    return kind(value)
