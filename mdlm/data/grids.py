"""Finds the puzzles in a text file: one on a line, or drawn as a grid with a row on each."""

import math
import re
from collections.abc import Iterable, Iterator

from mdlm.data.parsers import TITLES, BadLine, Line, Numbered
from mdlm.tasks.sudoku import words


def puzzles(lines: Iterable[Line], cells: int) -> Iterator[Numbered]:
    """Words may stand at the top of the file, and above a drawn grid, which keeps them as `title`.

    Any other line is passed on as a puzzle, to be refused as one.
    """
    side, first = math.isqrt(cells), True
    titles: list[Line] = []
    rows: list[Line] = []
    for number, line in lines:
        row = _cells(line, side)
        if not row or (re.search("--|==|──", line) and not re.search(r"\w", row)):  # A ruled line.
            continue
        if re.fullmatch(rf"[0-9.]{{{side}}}", row):
            rows.append((number, row))
        elif rows:
            raise _unfinished(number, rows, side)
        elif len(titles) < TITLES and _is_title(line, cells):
            titles.append((number, line.strip()))
        else:
            yield from titles if first else _as_puzzles(titles)
            yield number, {"prompt": line}
            titles, first = [], False
        if len(rows) == side:
            title = {"title": "\n".join(text for _, text in titles)} if titles else {}
            yield rows[0][0], {"prompt": "".join(text for _, text in rows), **title}
            titles, rows, first = [], [], False
    if rows:
        raise _unfinished(rows[-1][0], rows, side)
    yield from _as_puzzles(titles)


def _cells(line: str, side: int) -> str:
    """A spreadsheet's row leaves its blanks empty."""
    cells = [cell.strip() for cell in re.split("[,;\t]", line)]
    if len(cells) == side and max(map(len, cells)) == 1:
        return "".join(cell or "." for cell in cells)
    return "".join(words(line))


def _unfinished(number: int, rows: list[Line], side: int) -> BadLine:
    cause = f"the grid from line {rows[0][0]} ends after {len(rows)} rows"
    return BadLine(number, f"{cause}; write {side} rows of {side} cells, with . or 0 for a blank")


def _is_title(line: str, cells: int) -> bool:
    digits = {len(word): len(re.findall("[0-9.]", word)) for word in words(line)}
    puzzle = digits.get(cells) or any(count > cells / 2 for count in digits.values())
    return not puzzle and bool(re.search(r"^\s*#|[^\W\d_]{2}", line))


def _as_puzzles(titles: list[Line]) -> Iterator[Numbered]:
    return ((number, {"prompt": text}) for number, text in titles)
