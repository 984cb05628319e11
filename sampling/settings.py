"""Frozen, checked dataclasses whose numbers are traced, so that a sweep compiles once."""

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
    """A field with a range or choices. `static` is for numbers that fix a shape."""
    metadata = {"low": low, "high": high, "choices": tuple(choices), "static": static}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """A subclass is a dataclass and a pytree. Strings are static; a None default is a float."""

    __slots__ = ("_given",)  # Outside `vars`, which holds the fields alone.

    def __new__(cls, *_: Any, **fields: Any) -> Any:
        self = super().__new__(cls)
        object.__setattr__(self, "_given", frozenset(fields))
        return self

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), self.explicit_fields()  # So that a copy knows them too.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def explicit_fields(self) -> dict[str, Any]:
        """The fields that were passed to the constructor."""
        given = getattr(self, "_given", vars(self))
        return {name: value for name, value in vars(self).items() if name in given}

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(cls, frozen=True, kw_only=True))  # type: ignore[arg-type]
        static = [f.name for f in fields if isinstance(f.default, str) or f.metadata.get("static")]
        traced = [f.name for f in fields if f.name not in static]

        def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(self, n) for n in traced], tuple(getattr(self, n) for n in static)

        def unflatten(fixed: tuple[Any, ...], leaves: Iterable[Any]) -> Any:
            self = object.__new__(cls)  # Tracers cannot be checked.
            vars(self).update(zip([*static, *traced], [*fixed, *leaves], strict=True))
            return self

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            vars(self)[field.name] = _checked(field, getattr(self, field.name))


def _checked(field: dataclasses.Field, value: Any) -> Any:
    """`value` in the type of the field's default, since another type would compile anew."""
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
