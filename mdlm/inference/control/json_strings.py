"""Expressions for the contents of JSON strings, of a given length or format."""

import math
import string
from re import _parser  # type: ignore[attr-defined]

from mdlm.inference.control.characters import complement, ranges_of
from mdlm.inference.control.expressions import (
    Characters,
    Edge,
    Expression,
    Graph,
    concat,
    repeat,
)
from mdlm.inference.control.patterns import PatternReader

LONGEST_GROUP = 32
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    f"|(0[13578]|1[02])-31)|([1-9][0-9]{_LEAP}|([2468][048]|[13579][26])00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,6}})?(Z|[+-]{_CLOCK})"
_UUID = "[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
_HOST = r"([a-z][a-z0-9]{0,15}[.-]){0,2}[a-z][a-z0-9]{0,15}\.[a-z]{2,3}"
_URL = f"https?://{_HOST}(/[A-Za-z0-9._~/-]{{0,64}})?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_N = "[0-9]{1,4}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_N}D({_HOURS})?|{_HOURS})",
    "uuid": _UUID.replace("VERSION", "[1-8]"),
    **{f"uuid{version}": _UUID.replace("VERSION", version) for version in "1345678"},
    "email": f"[a-z0-9]{{1,20}}([._+-][a-z0-9]{{1,20}})?@{_HOST}",
    "hostname": _HOST,
    "uri": _URL,
    "uri-reference": _URL,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}",
}
FREE_FORMATS = ("password", "binary", "path")  # Any string is valid in these.

_read = PatternReader().read
_PLAIN = _read(r"[ !#-\[\]-~]")
_WIDE = _read(r'[\xa0-\U0003ffff]|\\["\\/bfnrt]')  # These take six more states to read.
_ANY = _read(r'[ !#-\[\]-~\xa0-\U0010ffff]|\\["\\/bfnrt]')
ANY_TEXT = repeat(_read("(?s)."), 0, None)


def longest_in_format(name: str) -> int:
    return _parser.parse(FORMATS[name]).getwidth()[1]


def of_length(low: int, high: int | None, most_wide: int | None) -> Expression:
    """Matches from `low` to `high` characters.

    If `most_wide` is given and that is more, a smaller automaton matches some of them. The
    characters after the first `low` are counted in `most_wide` groups of up to `LONGEST_GROUP`, and
    one that is escaped or is not ASCII uses up the rest of its group.
    """
    if most_wide is None or max(low, high or 0) <= most_wide:
        return repeat(_ANY, low, high)
    wide, plain = min(low, most_wide), max(low - most_wide, 0)
    start = concat(repeat(_ANY, wide, wide), repeat(_PLAIN, plain, plain))
    if high is None:
        return concat(start, repeat(_ANY, 0, None))
    length = min(high - low, most_wide * LONGEST_GROUP)
    group, edges = math.ceil(length / most_wide), list[Edge]()
    for i in range(length):
        end = min(i - i % group + group, length)
        edges += [(i, _PLAIN, i + 1), (i, None, -end)]
        edges += [(-end, _WIDE, end)] * (i + 1 == end)
    return concat(start, Graph(edges, range(length + 1)))


def initials(count: int) -> list[Characters]:
    """Splits all characters into at most `count` sets, in the order of digits and letters."""
    known = string.digits + string.ascii_lowercase
    count = min(count, len(known))
    parts = [known[i * len(known) // count : (i + 1) * len(known) // count] for i in range(count)]
    sets = [ranges_of(part + part.upper()) for part in parts[:-1]]
    return [*map(Characters, sets), Characters(complement(x for each in sets for x in each))]
