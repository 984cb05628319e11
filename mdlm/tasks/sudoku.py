"""The sudoku task: generates, parses and scores puzzles. A grid is C cells in row-major order."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Int

from mdlm.core.config import Require
from mdlm.core.errors import InputError
from mdlm.data.files import Reading, Record, stream_records
from mdlm.data.puzzles import find_puzzles, words
from mdlm.data.rows import Batch, Examples
from mdlm.data.splits import SPLITS, split_of
from mdlm.data.tokenizers import CharTokenizer, Tokenizer
from mdlm.tasks import EvaluationRows, Request, Source, Task, fingerprint

CELLS = (16, 81)


def digits(cells: int) -> str:
    return "123456789"[: math.isqrt(cells)]


def usual_blanks(cells: int) -> int:
    return 45 if cells == 81 else 8


@functools.cache
def units(cells: int) -> Int[np.ndarray, "C 3"]:
    """Returns each cell's row, column and box (its units). Every unit has a distinct id."""
    side = math.isqrt(cells)
    box = math.isqrt(side)
    row, column = np.divmod(np.arange(cells), side)
    return np.stack([row, side + column, 2 * side + row // box * box + column // box], axis=1)


def _solve_empty(rng: np.random.Generator, count: int, cells: int) -> Int[np.ndarray, "N C"]:
    """Fills `count` empty grids in parallel, and drops those that reach a dead end.

    Each step picks a cell with the fewest legal digits, and gives it one of them at random.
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
    """Returns solved grids with 0-based digits. A larger `count` starts with the same grids."""
    rng = np.random.default_rng([seed, SPLITS.index(split)])
    grids: list[np.ndarray] = []
    while len(grids) < count:
        solved = _solve_empty(rng, 2048, cells)
        grids += [grid for grid in solved if split_of(grid.tobytes()) == split]
    return np.stack(grids[:count])


def random_puzzles(count: int, cells: int, blanks: int, split: str, seed: int) -> list[str]:
    """Returns grids with random cells blanked, as text. A puzzle may have several solutions."""
    grids = random_grids(count, cells, split, seed)
    return list(map(puzzle_text, grids, random_blanks(count, cells, blanks, seed)))


def random_blanks(count: int, cells: int, blanks: int, seed: int) -> Bool[np.ndarray, "N C"]:
    return np.random.default_rng(seed).random((count, cells)).argsort(axis=1) < blanks


def puzzle_text(grid: Int[np.ndarray, " C"], blank: Bool[np.ndarray, " C"]) -> str:
    return "".join(np.where(blank, ".", (grid + 1).astype(str)))


def random_drafts(
    count: int, cells: int, wrong: tuple[int, int], split: str, seed: int
) -> list[tuple[str, str]]:
    """Returns (draft, solution) pairs. A draft has `wrong[0]` to `wrong[1]` incorrect cells."""
    side, truth = math.isqrt(cells), random_grids(count, cells, split, seed)
    pairs = []
    for index, grid in enumerate(truth):
        rng, draft = np.random.default_rng([seed, index]), grid.copy()
        spoilt = rng.permutation(cells)[: rng.integers(*wrong, endpoint=True)]
        draft[spoilt] = (grid[spoilt] + rng.integers(1, side, len(spoilt))) % side
        pairs.append(("".join(map(str, draft + 1)), "".join(map(str, grid + 1))))
    return pairs


def parse_puzzle(text: str, cells: int, legal: bool = True) -> str:
    """Returns the puzzle in `text` as a string of cells, with `.` for a blank.

    An id, solution or rating beside the puzzle, as in published data sets, is ignored. With
    `legal`, clues that break the rules are an error.
    """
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
    """Returns whether `grid` keeps the clues and obeys the rules. Any valid solution counts."""
    return (
        len(grid) == len(puzzle)
        and set(grid) <= set(digits(len(puzzle)))
        and all(clue in (".", cell) for clue, cell in zip(puzzle, grid, strict=True))
        and not _clash(grid)
    )


def valid_sudoku(text: str, example: dict[str, Any]) -> bool:
    return solves(text, parse_puzzle(example["prompt"], len(text)))


def valid_units(text: str, example: dict[str, Any]) -> float:
    """Returns the fraction of rows, columns and boxes in which no digit repeats."""
    of_cell = units(len(text))
    held = [{text[i] for i in np.nonzero(of_cell == unit)[0]} for unit in np.unique(of_cell)]
    return float(np.mean([len(each) ** 2 == len(text) for each in held]))


class Sudoku(Task):
    """The model trains on solved grids, and is evaluated on filling in the blanks of puzzles."""

    fills_blanks = True
    scorers: ClassVar = {"sudoku": valid_sudoku, "sudoku_units": valid_units}

    @property
    def cells(self) -> int:
        return self.config.data.length

    def check(self, require: Require) -> None:
        require(self.cells in CELLS, "data.length", "81 or 16, the cells of a grid")
        require(self.config.data.blanks <= self.cells, "data.blanks", f"{self.cells} or fewer")
        causal = self.config.sampler.name in ("ar", "speculative")
        require(not causal, "sampler.name", "one that sees the clues after a blank")

    def source(self, tokenizer: Tokenizer | None, *, decodes: bool, rewarded: bool) -> Source:
        data, rows, seed = self.config.data, self.config.train.validation_rows, self.config.seed
        train = random_grids(data.grids, self.cells, "train", seed)
        count = data.blanks or usual_blanks(self.cells)
        blanks = random_blanks(data.grids, self.cells, count, seed + 1)
        puzzles = random_puzzles(rows, self.cells, count, "validation", 0)
        return Source(
            CharTokenizer(digits(self.cells)),
            Examples.of(train, data.prompt_length)._replace(blanks=blanks if decodes else None),
            Batch.of(random_grids(rows, self.cells, "validation", seed), data.prompt_length),
            fingerprint(train),
            example=lambda i: Record(puzzle_text(train[i], blanks[i]), {}, f"puzzle {i + 1}"),
            held_out=[Record(p, {}, f"validation puzzle {i}") for i, p in enumerate(puzzles, 1)],
        )

    def examples(self, request: Request) -> tuple[list[Record], dict[str, Any]]:
        cells, (count, split, seed, *_) = self.cells, request
        blanks = request.blanks or usual_blanks(cells)
        wrong = request.wrong or ((4, 20) if cells == 81 else (1, 2))
        if (most := max(blanks, wrong[1])) > cells:
            raise InputError(f"a grid has {cells} cells and no room for {most}; use fewer")
        if request.revise:
            drafts = random_drafts(count, cells, wrong, split, seed)
            examples = [(draft, {"answer": truth}) for draft, truth in drafts]
        else:
            examples = [(p, {}) for p in random_puzzles(count, cells, blanks, split, seed)]
        records = [Record(*example, f"puzzle {i}") for i, example in enumerate(examples, 1)]
        return records, {"split": split} | (
            {"wrong": wrong} if request.revise else {"blanks": blanks}
        )

    def evaluation_rows(self, count: int, seed: int) -> EvaluationRows:
        grids = random_grids(count, self.cells, "test", seed)
        return EvaluationRows(Examples.of(grids), grids.size, paired=False)

    @property
    def empty_prompt(self) -> str:
        return "." * self.cells

    def read_prompts(self, path: str | Path, reading: Reading) -> Iterator[Record]:
        keys = "prompt", "puzzle", "quizzes", "question"
        return stream_records(path, reading, keys, lambda lines: find_puzzles(lines, self.cells))

    def between_blanks(self, prompt: str, draft: bool) -> list[str]:
        """Splits a puzzle at its blanks. The digits of a `draft` may break the rules."""
        return parse_puzzle(prompt, self.cells, legal=not draft).split(".")
