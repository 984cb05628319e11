"""Finds the code points that one character of a parsed regex matches, exactly as `re` does."""

import functools
import re
from collections.abc import Iterable
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from mdlm.inference.control.expressions import Ranges

_END = 0x110000


def matched(code: Any, value: Any, flags: int) -> Ranges:
    """Returns the code points of a literal, a negated literal, a class or a dot."""
    if str(code) == "ANY":
        return complement(() if flags & re.DOTALL else ((10, 11),))
    items = value if str(code) == "IN" else [(_parser.LITERAL, value)]
    ranges = list[tuple[int, int]]()
    for kind, item in items:
        if str(kind) == "CATEGORY":
            ranges += _category(item, flags & re.ASCII.value)
        elif str(kind) != "NEGATE":
            ranges.append((item[0], item[1] + 1) if str(kind) == "RANGE" else (item, item + 1))
    negated = str(code) == "NOT_LITERAL" or str(items[0][0]) == "NEGATE"
    exact = complement(ranges) if negated else merged(ranges)
    if not flags & re.IGNORECASE:
        return exact
    cased, their_ranges = _cased()
    found = "".join(_runs(code, value, flags).findall(cased))
    return merged([*without(exact, their_ranges), *ranges_of(found)])


def ranges_of(text: str) -> Ranges:
    return merged((point, point + 1) for point in map(ord, text))


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result = list[tuple[int, int]]()
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return tuple(result)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    edges = [0, *(edge for span in merged(ranges) for edge in span), _END]
    return tuple((a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b)


def without(ranges: Ranges, excluded: Ranges) -> Ranges:
    return complement([*complement(ranges), *excluded])


def _runs(code: Any, value: Any, flags: int) -> re.Pattern[str]:
    one = _parser.SubPattern(_parser.State(), [(code, value)])
    run = _parser.SubPattern(one.state, [(_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, one))])
    return _compiler.compile(run, flags)


@functools.cache
def _category(category: Any, flags: int) -> Ranges:
    runs = _runs(_parser.IN, [(_parser.CATEGORY, category)], flags or re.UNICODE.value)
    return tuple(match.span() for match in runs.finditer(_all_characters()))


@functools.cache
def _cased() -> tuple[str, Ranges]:
    """Returns the characters for which `re.IGNORECASE` can make a difference."""
    text = "".join(x for x in _all_characters()[:0x20000] if x.lower() != x or x.upper() != x)
    return text, ranges_of(text)


@functools.cache
def _all_characters() -> str:
    return "".join(map(chr, range(_END)))
