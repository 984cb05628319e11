import itertools

import numpy as np
import pytest

from mdlm import InputError
from mdlm.core.config import complete
from mdlm.data.files import Reading
from mdlm.tasks import sudoku


@pytest.fixture(scope="module")
def grids():
    return sudoku.random_grids(300, 81, "train", 0).reshape(-1, 9, 9)


def test_grids_keep_the_rules(grids):
    boxes = grids.reshape(-1, 3, 3, 3, 3).swapaxes(2, 3).reshape(-1, 9, 9)
    for lines in (grids, grids.swapaxes(1, 2), boxes):
        assert (np.sort(lines) == np.arange(9)).all()


def test_grids_are_not_permutations_of_one_another(grids):
    def swaps(grid):  # How many 2x2 swaps each pair of lines has: no symmetry changes the list.
        pairs = [*itertools.combinations(grid, 2), *itertools.combinations(grid.T, 2)]
        maps = [b[np.argsort(a)] for a, b in pairs]
        return tuple(sorted(int((m[m] == np.arange(9)).sum()) for m in maps))

    assert len({swaps(grid) for grid in grids}) > 150


def test_the_splits_share_no_grid_whatever_the_seed():
    """There are only 288 grids of 4x4, so here a leak could not hide."""
    splits = [
        {grid.tobytes() for grid in sudoku.random_grids(3000, 16, split, seed)}
        for seed, split in enumerate(["train", "validation", "test"])
    ]
    assert sum(map(len, splits)) == len(set.union(*splits)) == 288


def test_puzzles_have_their_blanks_and_a_longer_list_starts_the_same():
    puzzles = sudoku.random_puzzles(20, 81, 45, "test", 0)
    assert {puzzle.count(".") for puzzle in puzzles} == {45}
    assert sudoku.random_puzzles(5, 81, 45, "test", 0) == puzzles[:5]


def test_any_valid_completion_counts_and_nothing_else():
    puzzle = "..343412..434321"
    assert sudoku.solves("1234341221434321", puzzle)
    assert sudoku.solves("2134341212434321", puzzle)
    assert not sudoku.solves("1234341212434321", puzzle)  # Two columns clash.
    assert not sudoku.solves("1243431221343421", puzzle)  # Valid, with other clues.
    assert not sudoku.solves("1234234134124123", "." * 16)  # Only the boxes clash.
    assert not sudoku.solves(puzzle, puzzle)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has 0 cells"),
        ("1.3.34122143432 1234341221434321", "has 15 cells"),
        ("12x" + "." * 13, "cell 3"),
        ("1....1" + "0" * 10, "twice in box 1"),
    ],
)
def test_malformed_puzzles(text, message):
    with pytest.raises(InputError, match=message):
        sudoku.parse_puzzle(text, 16)


@pytest.mark.parametrize(
    ("name", "cells", "count"),
    [
        ("4x4_test_sudoku.csv", 16, 500),
        ("bank_easy_500.txt", 81, 500),
        ("bank_diabolical_1000.txt", 81, 1000),
        ("easy50.txt", 81, 50),
    ],
)
def test_published_puzzles_load_and_their_solutions_score(public_data, name, cells, count):
    task = sudoku.Sudoku(complete({"data.length": cells}))
    records = [*task.read_prompts(public_data / "sudoku" / name, Reading())]
    assert len(records) == count
    for prompt, fields, *_ in records:
        puzzle = sudoku.parse_puzzle(prompt, cells)
        assert puzzle.count(".") >= 0.45 * cells
        if "easy_500" in name or fields:
            assert sudoku.solves(fields.get("Solution") or prompt.split()[1], puzzle)
