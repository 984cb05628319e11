"""A scorer maps a generated text and its example's fields to a score, or None if unparsed."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mdlm.core.errors import InputError
from mdlm.core.plugins import load_function, users_code
from mdlm.data.files import Record
from mdlm.inference.judge import Judge
from mdlm.inference.loading import load
from mdlm.tasks import sudoku

Scorer = Callable[[str, dict[str, Any]], Any]


def make_scorer(name: str | None, judge: str | None, puzzles: bool) -> Scorer | None:
    """A built-in scorer, `module:function`, or the likelihood under the model `judge`."""
    if judge:
        return Judge(load(judge))
    built_in = {"exact": exact, "sudoku": valid_sudoku, "sudoku_units": valid_units}
    if name in built_in and name.startswith("sudoku") and not puzzles:
        raise InputError(f"the scorer {name} is for puzzles; use exact or module:function")
    return built_in.get(name) or load_function(name) if name else None


def checked_score(scorer: Scorer, record: Record, text: str) -> float | None:
    with users_code(f"{record.where}: the scorer"):
        score = scorer(text, {"prompt": record.prompt, **record.fields})
    if score is None:
        return None
    if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
        raise InputError(
            f"{record.where}: the scorer gave {score!r:.60}; return a finite number, or None"
        )
    return float(score)


def check_answers(records: Iterable[Record]) -> None:
    """Refuses examples that `exact` cannot score."""
    for record in records:
        if expected(record.fields) is None:
            raise InputError(
                f"{record.where}: no `answer` field; add one or a `response`, or name a scorer"
            )


def expected(example: dict[str, Any]) -> Any:
    return example.get("answer", example.get("response"))


def exact(text: str, example: dict[str, Any]) -> bool:
    """Whether the text is the example's `answer` or `response`, white space at the ends aside."""
    return text.strip() == str(expected(example)).strip()


def valid_sudoku(text: str, example: dict[str, Any]) -> bool:
    return sudoku.solves(text, sudoku.parse_puzzle(example["prompt"], len(text)))


def valid_units(text: str, example: dict[str, Any]) -> float:
    """The share of the rows, columns and boxes in which no digit repeats."""
    units = sudoku.units(len(text))
    digits = [{text[cell] for cell in np.nonzero(units == unit)[0]} for unit in np.unique(units)]
    return float(np.mean([len(each) ** 2 == len(text) for each in digits]))
