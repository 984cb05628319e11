"""Rewrites a Python regex in an explicit form that every engine interprets as `re` does.

Engines differ in what `\\w`, `.` and case folding cover, so each becomes a set of code points.
"""

import functools
import re
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from mdlm.core.errors import InputError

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


def spelt_out(pattern: str, without: str = "", search: bool = False) -> str:
    """Returns an explicit regex for the texts that `re.fullmatch` (or `re.search`) accepts.

    Texts that contain a character of `without` are excluded.
    """
    anything = f"{_characters(_parser.ANY, None, re.DOTALL.value, without)}*" if search else ""

    def sequence(nodes: Any, flags: int, first: bool, last: bool) -> str:
        """Rewrites parsed nodes. Anchors are allowed only `first` or `last` in the pattern."""
        parts = []
        for i, (code, value) in enumerate(nodes):
            kind, ends = str(code), (first and i == 0, last and i == len(nodes) - 1)
            if kind in _SETS:
                parts.append(
                    _characters(code, tuple(value) if kind == "IN" else value, flags, without)
                )
            elif kind == "SUBPATTERN":
                own = _compiler._combine_flags(flags, *value[1:3])
                parts.append(f"(?:{sequence(value[3], own, *ends)})")
            elif kind == "BRANCH":
                parts.append(f"(?:{'|'.join(sequence(each, flags, *ends) for each in value[1])})")
            elif kind in ("MAX_REPEAT", "MIN_REPEAT"):
                low, high, inner = value
                counts = f"{low},{'' if high == _parser.MAXREPEAT else high}"
                parts.append(f"(?:{sequence(inner, flags, False, False)}){{{counts}}}")
            elif not (kind == "AT" and str(value) in _STARTS * ends[0] + _ENDS * ends[1]):
                feature = _FEATURES.get(kind, kind)
                raise InputError(f"the pattern has {feature}, which is not supported; remove it")
        names = [str(value if str(code) == "AT" else code) for code, value in nodes] or [""]
        before = anything * (first and names[0] not in (*_STARTS, *_GROUPS))
        after = anything * (last and names[-1] not in (*_ENDS, *_GROUPS))
        return before + "".join(parts) + after

    try:
        tree = _parser.parse(pattern)
        return sequence(tree, tree.state.flags, first=True, last=True)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"the pattern is no regular expression ({error}); mend it") from None


@functools.cache
def _characters(code: Any, value: Any, flags: int, without: str) -> str:
    """Returns an explicit character class, found by testing every code point with `re`."""
    if str(code) == "LITERAL" and not flags & re.IGNORECASE and chr(value) not in without:
        return f"\\U{value:08x}"
    one = _parser.SubPattern(_parser.State(), [(code, value)])
    run = _parser.SubPattern(one.state, [(_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, one))])
    matches = _compiler.compile(run, flags).finditer
    cuts = sorted([(ord(char), ord(char) + 1) for char in without] + [(0xD800, 0xE000)])
    edges = [0, *(edge for cut in cuts for edge in cut), 0x110000]
    spans = zip(edges[::2], edges[1::2], strict=True)
    ranges = [match.span() for span in spans for match in matches(_all_characters(), *span)]
    if not ranges:
        raise InputError("the pattern needs a character that cannot be written here; remove it")
    return f"[{''.join(_range(start, stop) for start, stop in ranges)}]"


def _range(start: int, stop: int) -> str:
    return f"\\U{start:08x}-\\U{stop - 1:08x}"


@functools.cache
def _all_characters() -> str:
    return "".join(map(chr, range(0x110000)))
