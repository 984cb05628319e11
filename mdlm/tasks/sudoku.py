"""Sudoku: random grids, their splits, and puzzles as text. A grid is its C cells, row by row."""

import functools
import math
import re

import numpy as np
from jaxtyping import Bool, Int

from mdlm.core.errors import InputError
from mdlm.data.splits import SPLITS, split_of

CELLS = (16, 81)


def digits(cells: int) -> str:
    return "123456789"[: math.isqrt(cells)]


def usual_blanks(cells: int) -> int:
    return 45 if cells == 81 else 8


@functools.cache
def units(cells: int) -> Int[np.ndarray, "C 3"]:
    """The row, the column and the box of each cell, numbered apart from each other."""
    side = math.isqrt(cells)
    box = math.isqrt(side)
    row, column = np.divmod(np.arange(cells), side)
    return np.stack([row, side + column, 2 * side + row // box * box + column // box], axis=1)


def _solve_empty(rng: np.random.Generator, count: int, cells: int) -> Int[np.ndarray, "N C"]:
    """Fills `count` empty grids at once, and drops those that reach a dead end.

    Each step takes a cell with the fewest digits left, and gives it one of them at random.
    """
    side, rows = math.isqrt(cells), np.arange(count)
    peers = (units(cells)[:, None] == units(cells)[None]).any(axis=-1).astype(np.uint16)
    options = np.full((count, cells), 2**side - 1, np.uint16)  # A bit for each digit.
    grids = np.zeros((count, cells), np.int8)
    filled = np.zeros((count, cells), np.uint8)
    alive = np.ones(count, bool)
    for _ in range(cells):
        cell = (np.bitwise_count(options) | filled).argmin(axis=1)
        allowed = options[rows, cell, None] >> np.arange(side) & 1
        digit = (allowed * (1 + rng.random(allowed.shape))).argmax(axis=1)
        alive &= allowed.any(axis=1)
        grids[rows, cell], filled[rows, cell] = digit, 255
        options &= ~(peers[cell] << digit.astype(np.uint16)[:, None])
    return grids[alive]


def random_grids(count: int, cells: int, split: str, seed: int) -> Int[np.ndarray, "N C"]:
    """Finished grids with digits from 0. A larger `count` begins with the same grids."""
    rng = np.random.default_rng([seed, SPLITS.index(split)])
    grids: list[np.ndarray] = []
    while len(grids) < count:
        solved = _solve_empty(rng, 2048, cells)
        grids += [grid for grid in solved if split_of(grid.tobytes()) == split]
    return np.stack(grids[:count])


def random_puzzles(count: int, cells: int, blanks: int, split: str, seed: int) -> list[str]:
    """Grids with random cells blanked. A puzzle may have several solutions."""
    grids = random_grids(count, cells, split, seed)
    return list(map(puzzle_text, grids, random_blanks(count, cells, blanks, seed)))


def random_blanks(count: int, cells: int, blanks: int, seed: int) -> Bool[np.ndarray, "N C"]:
    return np.random.default_rng(seed).random((count, cells)).argsort(axis=1) < blanks


def puzzle_text(grid: Int[np.ndarray, " C"], blank: Bool[np.ndarray, " C"]) -> str:
    return "".join(np.where(blank, ".", (grid + 1).astype(str)))


def random_drafts(
    count: int, cells: int, wrong: tuple[int, int], split: str, seed: int
) -> list[tuple[str, str]]:
    """Grids with from `wrong[0]` to `wrong[1]` cells given another digit, and the true grids."""
    side, truth = math.isqrt(cells), random_grids(count, cells, split, seed)
    pairs = []
    for index, grid in enumerate(truth):
        rng, draft = np.random.default_rng([seed, index]), grid.copy()
        spoilt = rng.permutation(cells)[: rng.integers(*wrong, endpoint=True)]
        draft[spoilt] = (grid[spoilt] + rng.integers(1, side, len(spoilt))) % side
        pairs.append(("".join(map(str, draft + 1)), "".join(map(str, grid + 1))))
    return pairs


def words(text: str) -> list[str]:
    """What stands between spaces, commas, quotes, brackets and the lines of a drawn grid."""
    return re.findall(r"""[^\s,;:"'\[\]|+=\u2500-\u257f-]+""", text)


def parse_puzzle(text: str, cells: int, legal: bool = True) -> str:
    """The cells, with `.` for a blank. Published lines have an id, solution or rating beside."""
    parts = words(text.replace("0", "."))
    grids = [word for word in parts if len(word) > 0.75 * cells]
    if sum(len(grid) == cells and "." in grid for grid in grids) > 1:
        raise InputError("several puzzles stand on the line; give each its own")
    puzzle = max(grids, key=lambda grid: grid.count("."), default="".join(parts))
    fix = f"write {cells} cells, each 1 to {digits(cells)[-1]}, or . or 0 for a blank"
    if legal and grids and parts[1:] and "." not in puzzle and len(puzzle) == cells:
        raise InputError(f"the line has a finished grid, and no puzzle beside it; {fix}, as text")
    if len(puzzle) != cells:
        raise InputError(f"the puzzle has {len(puzzle)} cells; {fix}")
    for index, cell in enumerate(puzzle):
        if cell not in digits(cells) + ".":
            raise InputError(f"cell {index + 1} of the puzzle is {cell!r}; {fix}")
    if legal and (clash := _clash(puzzle)):
        raise InputError(f"the puzzle has {clash}; mend its clues")
    return puzzle


def _clash(grid: str) -> str | None:
    seen = set()
    for cell, cell_units in zip(grid, units(len(grid)).tolist(), strict=True):
        for unit in cell_units:
            if cell != "." and (unit, cell) in seen:
                kind, number = divmod(unit, math.isqrt(len(grid)))
                return f"{cell} twice in {('row', 'column', 'box')[kind]} {number + 1}"
            seen.add((unit, cell))
    return None


def solves(grid: str, puzzle: str) -> bool:
    """Whether `grid` keeps the clues and the rules. Any such completion counts."""
    return (
        len(grid) == len(puzzle)
        and set(grid) <= set(digits(len(puzzle)))
        and all(clue in (".", cell) for clue, cell in zip(puzzle, grid, strict=True))
        and not _clash(grid)
    )
