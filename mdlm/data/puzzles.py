"""Finds the sudoku puzzles in a text file or a spreadsheet."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator

from mdlm.data.parsers import TITLES, BadLine, Line, Numbered


def words(text: str) -> list[str]:
    """Splits text at spaces, commas, quotes, brackets and the lines of a drawn grid."""
    return re.findall(r"""[^\s,;:"'\[\]|+=\u2500-\u257f-]+""", text)


def find_puzzles(lines: Iterable[Line], cells: int) -> Iterator[Numbered]:
    """Yields a text file's puzzles, each written on one line or as a grid with one row per line.

    Text is allowed at the top of the file, and above a grid, where it becomes the `title` field.
    Comments, which start with `#`, are allowed anywhere. Any other line is yielded as a puzzle, so
    that parsing it reports the error.
    """
    side, first = math.isqrt(cells), True
    titles: list[Line] = []

    def is_row(line: Line) -> bool:
        return bool(re.fullmatch(rf"[0-9.]{{{side}}}|", _row_cells(line[1], side)))

    kept = (line for line in lines if not _is_blank_or_rule(line[1], side))
    for of_rows, group in itertools.groupby(kept, is_row):
        if of_rows:
            for number, grid in _grids([*group], side):
                title = {"title": "\n".join(text for _, text in titles)} if titles else {}
                yield number, {"prompt": grid, **title}
                titles, first = [], False
            continue
        for number, line in group:
            if _is_title(line, cells) and (len(titles) < TITLES or _is_comment(line)):
                titles.append((number, line.strip()))
            else:
                yield from titles if first else _as_puzzles(titles)
                yield number, {"prompt": line}
                titles, first = [], False
    yield from _as_puzzles(titles)


def _is_blank_or_rule(line: str, side: int) -> bool:
    row = _row_cells(line, side)
    if not row:
        return len(_split_cells(line)) != side
    return bool(re.search("--|==|──", line) and not re.search(r"\w", row))


def _grids(lines: list[Line], side: int) -> Iterator[Line]:
    """Yields the grids in consecutive rows.

    A spreadsheet's empty row is either a row without clues, or a gap between boxes or grids. The
    first of these readings that leaves only whole grids is used.
    """
    rows = [(number, _row_cells(line, side)) for number, line in lines]
    filled = [row for row in rows if row[1]]
    above = itertools.accumulate(bool(row) for _, row in rows)
    gaps = all(row or n % math.isqrt(side) == 0 for n, (_, row) in zip(above, rows, strict=True))
    between_grids = (len(rows) + 1) % (side + 1) < 2 and not any(
        x for _, x in rows[side :: side + 1]
    )
    if gaps and (len(filled) % side == 0 or (len(rows) % side and not between_grids)):
        rows = filled
    elif between_grids and len(rows) % side:
        del rows[side :: side + 1]
    for start in range(0, len(rows), side):
        if len(grid := rows[start : start + side]) < side:
            cause = f"the grid from line {grid[0][0]} ends after {len(grid)} rows"
            fix = f"write {side} rows of {side} cells, with . or 0 for a blank"
            raise BadLine(grid[-1][0], f"{cause}; {fix}")
        yield grid[0][0], "".join(row or "." * side for _, row in grid)


def _split_cells(line: str) -> list[str]:
    return [cell.strip() for cell in re.split("[,;\t]", line)]


def _row_cells(line: str, side: int) -> str:
    """Returns the cells on a line. In a spreadsheet's row, an empty cell is a blank."""
    cells = _split_cells(line)
    if len(cells) == side and max(map(len, cells)) == 1:
        return "".join(cell or "." for cell in cells)
    return "".join(words(line))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _is_title(line: str, cells: int) -> bool:
    digits = {len(word): len(re.findall("[0-9.]", word)) for word in words(line)}
    puzzle = digits.get(cells) or any(count > cells / 2 for count in digits.values())
    return not puzzle and bool(re.search(r"^\s*#|[^\W\d_]{2}", line))


def _as_puzzles(titles: list[Line]) -> Iterator[Numbered]:
    return ((number, {"prompt": text}) for number, text in titles if not _is_comment(text))
