"""A task is a list of prompts and a scorer."""

import json
import math
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mdlm.data import sudoku
from mdlm.data.files import Record
from mdlm.data.sources import fingerprint
from mdlm.errors import InputError
from mdlm.generation import LanguageModel, read_prompts
from mdlm.plugins import load_function, users_code

# From a generated text and the example's fields to a score. None means that it did not parse.
Scorer = Callable[[str, dict[str, Any]], Any]


class Task(NamedTuple):
    records: list[Record]
    scorer: Scorer
    about: dict[str, Any]  # For the report: enough to make the same task again.

    def score(self, record: Record, text: str) -> float | None:
        with users_code(f"{record.where}: the scorer"):
            score = self.scorer(text, {"prompt": record.prompt, **record.fields})
        if score is None:
            return None
        if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
            raise InputError(
                f"{record.where}: the scorer gave {score!r:.60}; return a finite number, or None"
            )
        return float(score)


def exact(text: str, example: dict[str, Any]) -> bool:
    """Whether the text is the example's `answer`, white space at the ends aside."""
    return text.strip() == str(example["answer"]).strip()


def valid_sudoku(text: str, example: dict[str, Any]) -> bool:
    return sudoku.solves(text, sudoku.parse_puzzle(example["prompt"], len(text)))


def load_task(
    name: str,
    model: LanguageModel,
    *,
    scorer: str | None = None,
    limit: int | None = None,
    blanks: int | None = None,
    split: str | None = None,
    seed: int = 0,
) -> Task:
    """`sudoku` for generated puzzles, or a file of prompts."""
    puzzles, cells = model.config.data.kind == "sudoku", model.config.data.length
    about: dict[str, Any] = {"name": name}
    if name == "sudoku":
        if not puzzles:
            raise InputError("the task sudoku needs a Sudoku model; give --task a JSON Lines file")
        blanks, split = blanks or sudoku.usual_blanks(cells), split or "test"
        if blanks > cells:
            raise InputError(f"a grid has {cells} cells and no room for {blanks} blanks; use fewer")
        prompts = sudoku.random_puzzles(limit or 500, cells, blanks, split, seed)
        records = [Record(prompt, {}, f"puzzle {i}") for i, prompt in enumerate(prompts, 1)]
        about |= {"blanks": blanks, "split": split}
    elif not Path(name).exists():
        raise InputError(f"the task {name} is no file; give --task sudoku or a file of prompts")
    elif blanks or split:
        raise InputError("--blanks and --split are for --task=sudoku; leave them out for a file")
    else:
        records = read_prompts(model, name)[:limit]

    built_in = {"exact": exact, "sudoku": valid_sudoku}
    scorer = scorer or ("sudoku" if puzzles else "exact")
    if scorer == "sudoku" and not puzzles:
        raise InputError("the scorer sudoku needs a Sudoku model; use exact or module:function")
    for record in records:
        if scorer == "exact" and "answer" not in record.fields:
            raise InputError(f"{record.where}: no `answer` field; add one, or name a --scorer")
    content = json.dumps([record[:2] for record in records], sort_keys=True)
    about |= {"scorer": scorer, "n": len(records), "sha256": fingerprint(content)}
    return Task(records, built_in.get(scorer) or load_function(scorer), about)
