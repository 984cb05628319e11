"""The expression for the JSON numbers within a schema's bounds and `multipleOf`."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from mdlm.core.errors import InputError
from mdlm.inference.control.expressions import (
    Edge,
    Expression,
    Graph,
    character,
    concat,
    literal,
    union,
)
from mdlm.inference.control.patterns import PatternReader

KEYWORDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})
MOST_DIGIT_STATES = 5000
_PLACES, _MOST_PLACES = 9, 40  # Decimal places: as a rule, and where the bounds need more.
_LARGEST = 10**308
_EXACT = 2**40  # Up to here, floats hold the multiples of a fraction that is a power of two.
_ANY_INTEGER = PatternReader().read("-?(0|[1-9][0-9]*)")
_ANY_NUMBER = concat(_ANY_INTEGER, PatternReader().read(r"(\.[0-9]+)?([eE][+-][0-9]{1,2})?"))


def numbers(node: Mapping[str, Any], whole: bool) -> Expression:
    """Matches valid numbers, whether a validator reads them as decimals or as floats."""
    return _numbers(whole, **{key: node[key] for key in sorted(KEYWORDS & node.keys())})


@functools.lru_cache(maxsize=64, typed=True)
def _numbers(whole: bool, **given: float | int) -> Expression:
    if not given:
        return _ANY_INTEGER if whole else _ANY_NUMBER
    if any(abs(x) > _LARGEST and isinstance(x, int) for x in given.values()):
        raise InputError("a bound is beyond the range of floats; remove it")
    step = given.get("multipleOf")
    exact = None if step is None else Fraction(str(step))
    unit = Fraction(exact.numerator) if exact and whole else exact
    if exact and unit and isinstance(step, float):
        if listed := _few_multiples(given, unit, step):
            return union(map(literal, listed))
        # Validators divide in floats, which gets 0.07 / 0.01 wrong but not 0.25 / 0.01.
        if abs(Fraction(step) / exact - 1) > Fraction(1, 2**54):
            raise InputError(f"`multipleOf` {step} is inexact in floats; give it close bounds")
        unit = Fraction(unit.numerator, math.gcd(unit.denominator, 2**10))
        given["minimum"] = max(given.get("minimum", -_EXACT), -_EXACT)
        given["maximum"] = min(given.get("maximum", _EXACT), _EXACT)
    if whole or unit:
        places = unit.denominator.bit_length() - 1 if unit else 0
    else:
        needed = (3 - int(Decimal(str(x)).as_tuple().exponent) for x in given.values())
        places = min(max(_PLACES, *needed), _MOST_PLACES)
    low, high = _lowest(given, 1, places), _lowest(given, -1, places)
    high = None if high is None else -high
    modulus = int(unit * 10**places) if unit else 1
    options = []
    for sign, start, stop in (("", low, high), ("-", high and -high, low and -low)):
        start = max(start or 0, len(sign))  # There is no negative zero.
        if stop is None or start + -start % modulus <= stop:
            options.append(concat(literal(sign), _magnitudes(start, stop, places, modulus)))
    if not options:
        raise InputError("no value is valid; loosen it")
    return union(options)


def _lowest(given: Mapping[str, Any], sign: int, places: int) -> int | None:
    """Returns the lowest value of `sign` times the number, in units of the last decimal place."""
    keys = ("minimum", "exclusiveMinimum") if sign > 0 else ("maximum", "exclusiveMaximum")
    lows = []
    for key in given.keys() & keys:
        bound, exclusive = sign * given[key], key.startswith("exclusive")
        readings = [Fraction(str(bound))] + [Fraction(bound)] * (not places or abs(bound) > 2**53)
        lows += [
            math.floor(x * 10**places) + 1 if exclusive else math.ceil(x * 10**places)
            for x in readings
        ]
        if places and (exclusive or float(bound) < bound):  # A decimal may round to the bound.
            above = min(math.nextafter(bound, math.inf), float(_LARGEST) * 1.7)
            lows.append(math.ceil(max(Fraction(str(above)), Fraction(above)) * 10**places))
    return max(lows, default=None)


def _few_multiples(given: Mapping[str, Any], unit: Fraction, step: float) -> list[str]:
    """Lists the multiples that float division accepts, if the bounds hold at most 1,000."""
    low, high = _lowest(given, 1, _PLACES), _lowest(given, -1, _PLACES)
    if low is None or high is None or -high - low > 1000 * unit * 10**_PLACES:
        return []
    scaled = unit * 10**_PLACES
    values = [k * unit for k in range(math.ceil(low / scaled), math.floor(-high / scaled) + 1)]
    texts = {x: str(x if x.denominator == 1 else float(x)) for x in values if abs(x) < _EXACT}
    return [t for x, t in texts.items() if Fraction(t) == x and (float(x) / step).is_integer()]


class _Prefix(NamedTuple):
    """What matters about the digits that have been read."""

    digits: int  # Before the point.
    places: int  # After the point, or -1 before it.
    orders: tuple[int, ...]  # For each bound: -1, 0 or 1 if the digits are below, at or above its.
    remainder: int


def _magnitudes(low: int, high: int | None, places: int, modulus: int) -> Expression:
    """Matches the unsigned x for which x * 10^places is a multiple of `modulus` in the bounds."""
    bounds = [str(x).zfill(places + 1) for x in (low, high) if x is not None]
    widths = [len(bound) - places for bound in bounds]

    def pointed(at: _Prefix) -> _Prefix:
        """Ends the whole part, where more digits mean a larger number."""
        pairs = zip(widths, at.orders, strict=True)
        orders = tuple((at.digits > width) - (at.digits < width) or x for width, x in pairs)
        return _Prefix(0, 0, orders, at.remainder)

    def after(at: _Prefix, digit: str) -> _Prefix:
        orders = []
        for bound, width, order in zip(bounds, widths, at.orders, strict=True):
            other = bound[:width][at.digits :][:1] if at.places < 0 else bound[width + at.places]
            orders.append(order or (digit > other) - (digit < other))
        counts = (min(at.digits, widths[-1]) + 1, -1) if at.places < 0 else (0, at.places + 1)
        return _Prefix(*counts, tuple(orders), (at.remainder * 10 + int(digit)) % modulus)

    def is_valid(at: _Prefix) -> bool:
        at = pointed(at) if at.places < 0 else at
        rests = (int(bound[n + at.places :] or 0) for bound, n in zip(bounds, widths, strict=True))
        above, *below = (x or -bool(rest) for x, rest in zip(at.orders, rests, strict=True))
        multiple = not at.remainder * 10 ** (places - at.places) % modulus
        return above >= 0 and 1 not in below and multiple

    def moves(at: _Prefix) -> Iterator[tuple[str, _Prefix]]:
        if at.places < 0 and at.digits and places:
            yield ".", pointed(at)
        if at.places < places and (at.places >= 0 or high is None or at.digits < widths[-1]):
            digits = "123456789" if at == start else "0123456789"
            yield from ((digit, after(at, digit)) for digit in digits)

    def edges() -> Iterable[Edge]:
        zero, states, seen = after(start, "0"), [start], {start}
        yield from [(0, None, start), (0, character("0"), "zero")]
        yield from [("zero", None, "end")] * is_valid(zero)
        if places:
            yield "zero", character("."), pointed(zero)
            states.append(pointed(zero))
        for at in states:
            if at != start and at.places and is_valid(at):
                yield at, None, "end"
            for char, onward in moves(at):
                yield at, character(char), onward
                if onward not in seen:
                    seen.add(onward)
                    states.append(onward)
            if len(states) > MOST_DIGIT_STATES:
                cause = f"checking the digits takes more than {MOST_DIGIT_STATES} states"
                raise InputError(f"{cause}; use a smaller `multipleOf`, or narrower bounds")

    start = _Prefix(0, -1, (0,) * len(bounds), 0)
    return Graph(edges(), ["end"])
