"""Converts a regex to an expression, with the parser of Python's `re`."""

import re
import warnings
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from mdlm.core.errors import InputError
from mdlm.inference.control import characters
from mdlm.inference.control.expressions import (
    Characters,
    Expression,
    TooLargeError,
    check_size,
    concat,
    repeat,
    union,
)

MOST_LENGTH, MOST_SET_COST = 50_000, 100_000
_SETS = ("LITERAL", "NOT_LITERAL", "IN", "ANY")
_GROUPS = ("SUBPATTERN", "BRANCH")
_STARTS, _ENDS = ("AT_BEGINNING", "AT_BEGINNING_STRING"), ("AT_END", "AT_END_STRING")
_FEATURES = {
    **dict.fromkeys(["ASSERT", "ASSERT_NOT", "FAILURE"], "a look-ahead or look-behind"),
    **dict.fromkeys(["GROUPREF", "GROUPREF_EXISTS"], "a back-reference"),
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": r"\b, or a ^ or $ that is not at an end",
}
_SURROGATES = ((0xD800, 0xE000),)
# JSON escapes the first of these, and regex dialects disagree on whether the last three are spaces.
_NOT_IN_SCHEMAS = characters.ranges_of('"\\' + "".join(map(chr, range(32))) + "\u2028\u2029\ufeff")


class UnsupportedPatternError(InputError):
    """The regex is valid, but has a feature that is not supported."""


class PatternReader:
    """Reads regexes, with limits on the total length and on the character sets of all of them.

    Args:
        in_schema: Whether to read them as JSON Schema does. A pattern then matches anywhere in the
            text unless it is anchored, and a class such as `\\w` or `\\W` holds only the characters
            that it has both in ASCII and in Unicode mode, so that every validator agrees.
    """

    def __init__(self, in_schema: bool = False) -> None:
        self._in_schema, self._length, self._cost, self._edges = in_schema, 0, 0, 0
        self._sets, self._read = dict[Any, Characters](), dict[str, Expression]()

    def read(self, pattern: str) -> Expression:
        if pattern in self._read:
            return self._read[pattern]
        self._length += len(pattern)
        if self._length > MOST_LENGTH:
            raise TooLargeError(f"the pattern has more than {MOST_LENGTH} characters", "shorten it")
        try:
            with warnings.catch_warnings(action="ignore"):  # About future meanings of `[[` or `--`.
                tree = _parser.parse(pattern)
            self._read[pattern] = self._sequence(tree, tree.state.flags, first=True, last=True)
        except InputError:
            raise
        except RecursionError:
            raise InputError("the pattern's groups are nested too deeply; flatten them") from None
        except (re.error, OverflowError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"the pattern is no regular expression ({cause}); mend it") from None
        return self._read[pattern]

    def _sequence(self, nodes: Any, flags: int, first: bool, last: bool) -> Expression:
        """Converts parsed nodes. Anchors are allowed only `first` or `last` in the pattern."""
        parts: list[Expression] = []
        for i, (code, value) in enumerate(nodes):
            kind, ends = str(code), (first and i == 0, last and i == len(nodes) - 1)
            if kind in _SETS:
                key = code, tuple(value) if kind == "IN" else value, flags
                parts.append(self._sets.get(key) or self._set(*key))
            elif kind == "SUBPATTERN":
                own = _compiler._combine_flags(flags, *value[1:3])
                parts.append(self._sequence(value[3], own, *ends))
            elif kind == "BRANCH":
                parts.append(union([self._sequence(each, flags, *ends) for each in value[1]]))
            elif kind in ("MAX_REPEAT", "MIN_REPEAT"):
                low, high, inner = value
                item = self._sequence(inner, flags, False, False)
                parts.append(repeat(item, low, None if high == _parser.MAXREPEAT else high))
                self._edges += max(parts[-1].size - item.size, 0)
                check_size(self._edges)  # Many large repeats would be built before they are joined.
            elif not (kind == "AT" and str(value) in _STARTS * ends[0] + _ENDS * ends[1]):
                cause = f"the pattern has {_FEATURES.get(kind, kind)}, which is not supported"
                raise UnsupportedPatternError(f"{cause}; remove it")
        if self._in_schema and (first or last):
            names = [str(value if str(code) == "AT" else code) for code, value in nodes] or [""]
            anything = [repeat(self._set(_parser.ANY, None, re.DOTALL.value), 0, None)]
            before = anything * (first and names[0] not in (*_STARTS, *_GROUPS))
            parts = before + parts + anything * (last and names[-1] not in (*_ENDS, *_GROUPS))
        return concat(*parts)

    def _set(self, code: Any, value: Any, flags: int) -> Characters:
        if (code, value, flags) in self._sets:
            return self._sets[code, value, flags]
        self._cost += _cost(code, value, flags) * (3 if self._in_schema else 1)
        if self._cost > MOST_SET_COST:
            raise TooLargeError("the pattern has too many different character sets", "use fewer")
        ranges = characters.without(characters.matched(code, value, flags), _SURROGATES)
        if self._in_schema:
            for mode in (re.ASCII, re.UNICODE):
                own = flags & ~(re.ASCII | re.UNICODE).value | mode.value
                others = characters.complement(characters.matched(code, value, own))
                ranges = characters.without(ranges, others + _NOT_IN_SCHEMAS)
        if not ranges:
            raise InputError("the pattern needs a character that cannot be written here; remove it")
        self._sets[code, value, flags] = Characters(ranges)
        return self._sets[code, value, flags]


def _cost(code: Any, value: Any, flags: int) -> int:
    """Estimates the work of finding a set's characters, which ignoring case adds much to."""
    items = value if str(code) == "IN" else ()
    cost = 5 + sum(300 if str(kind) == "CATEGORY" else 1 for kind, _ in items)
    if flags & re.IGNORECASE:
        widths = (min(x[1] - x[0], 2**16) for kind, x in items if str(kind) == "RANGE")
        cost += 100 + sum(widths) // 10
    return cost
