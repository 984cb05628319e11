"""Checks the types of the public functions' arguments."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from mdlm.core.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(NamedTuple):
    """The values that an argument may have. `a | b` allows those of either."""

    words: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Kind") -> "Kind":
        words = f"{self.words}, or {other.words}"
        return Kind(words, lambda x: self.accepts(x) or other.accepts(x))

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise InputError(f"{name} is {' '.join(repr(value).split()):.60}; give {self.words}")


def instance(words: str, *types: Any) -> Kind:
    return Kind(words, lambda x: isinstance(x, types))


def list_of(words: str, item: Kind) -> Kind:
    """Accepts a list, a tuple, a set or an array whose items are all of one kind."""

    def accepts(x: Any) -> bool:
        x = np.asarray(x).tolist() if hasattr(x, "__array__") else x
        return isinstance(x, list | tuple | set | frozenset | range) and all(map(item.accepts, x))

    return Kind(words, accepts)


def dict_of(words: str, key: Kind, value: Kind) -> Kind:
    def accepts(x: Any) -> bool:
        items = x.items() if isinstance(x, Mapping) else None
        return items is not None and all(key.accepts(k) and value.accepts(v) for k, v in items)

    return Kind(words, accepts)


def one_of(*values: str) -> Kind:
    return Kind(" or ".join(map(repr, values)), lambda x: isinstance(x, str) and x in values)


ANYTHING = instance("anything", object)
NONE = instance("None", type(None))
TEXT = instance("a string", str)
PATH = instance("a path", str, os.PathLike)
NUMBER = instance("a number", numbers.Real)
FLAG = instance("True or False", int, np.bool_, type(None))
FUNCTION = Kind("a function", callable)
WHOLE = Kind("a whole number", lambda x: isinstance(x, numbers.Integral) and type(x) is not bool)
COUNT = Kind("a whole number of 1 or more", lambda x: WHOLE.accepts(x) and x > 0)
IDS = list_of("a list of token ids", WHOLE)
SEVERAL = Kind("a list", lambda x: isinstance(x, Iterable) and not isinstance(x, bytes | Mapping))


def checks(**kinds: Kind) -> Callable[[Function], Function]:
    """Makes a function raise `InputError` for an argument that is not of the given kind."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def checked(*args: Any, **keywords: Any) -> Any:
            for name, value in signature.bind(*args, **keywords).arguments.items():
                kinds.get(name, ANYTHING).check(name, value)
            return function(*args, **keywords)

        return cast(Function, checked)

    return decorate
