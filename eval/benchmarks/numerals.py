"""Reads numbers as they are written in prose and in LaTeX."""

import re
import unicodedata
from fractions import Fraction

_MAX_CHARACTERS = 100
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
# These rewrite LaTeX and typography as plain text, in order.
_REWRITES = (
    (r"\{,\}|,\\!", ","),
    (r"\\[,;:! ]|\\q?quad|[~\u00a0\u2009\u202f]", " "),
    (r"(?<=\d) {2,}(?=\d)", " "),
    (r"[\u2212\u2013]|\b[Nn]egative (?=\$?\d)", "-"),
    (r"\\?[$%€£¥₹]|\\[()\[\]]|\\(?:left|right|displaystyle)\b|\^\{?\\circ\}?", ""),
    (r"(?:(?<=[a-z]{2})|(?<=\bm)) ?\^\{?[23]\}?", ""),  # The exponent of a unit, as in cm^2.
    (r"(?<=\d)(?=\\[dt]?frac|[¼-¾⅐-⅞])", " "),
    (r"\\[dt]?frac ?(?:\{ *(-?[\d.,]+) *\}|(\d)) ?(?:\{ *([\d.,]+) *\}|(\d))", r"\1\2/\3\4"),
    (r"(?<=\d):00\b", ""),
    (r" {2,}", " "),
)
# Separators are between groups of three digits.
_DECIMAL = r"(?:\d{1,3}(?:[, ]\d{3}(?!\d))++|\d++|(?<![\w.])(?=\.\d))(?:\.\d++)?+"
# A minus is a sign only if no operand precedes it. A root, a power, a time of day or a multiple of
# pi is matched whole, so that a part of it is not taken for a number.
NUMBER = re.compile(
    r"(?P<before>(?:\\sqrt|√|\^|\}\{)[{( -]{0,3})?(?P<sign>(?<![0-9A-Za-z)])-)?"
    rf"(?:(?P<whole>\d++) (?=\d++/\d))?(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>{_DECIMAL}))?+"
    rf"(?P<after>(?:[\^:e][{{+-]{{0,2}}\d++|[²³]| ?(?:\\pi|π))*+)"
    rf"(?: (?P<scale>{'|'.join(_SCALES)}))?"
)


def plain(text: str) -> str:
    """Returns the text without currency signs and LaTeX's spacing, and with fractions as `1/2`."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return re.sub(
        "[¼-¾⅐-⅞]", lambda x: unicodedata.normalize("NFKC", x[0]).replace("\u2044", "/"), text
    )


def value(number: re.Match[str]) -> Fraction | None:
    """Returns the value of a match of `NUMBER`, or None if it is not a plain number or fraction."""
    if number["before"] or number["after"] or len(number[0]) > _MAX_CHARACTERS:
        return None
    whole, top, bottom = (
        Fraction(re.sub("[, ]", "", digits))
        for digits in (number["whole"] or "0", number["top"], number["bottom"] or "1")
    )
    scale = _SCALES.get(number["scale"], 1) * (-1 if number["sign"] else 1)
    return (whole + top / bottom) * scale if bottom else None
