"""A task is a list of prompts and a scorer."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mdlm.data import sudoku
from mdlm.data.files import Record
from mdlm.data.sources import fingerprint, problem_pairs
from mdlm.errors import InputError
from mdlm.eval.likelihood import held_out
from mdlm.generation import LanguageModel, read_prompts
from mdlm.scorers import Scorer, check_answers, checked_score, expected, make_scorer

PROMPT_CHARACTERS = 24  # Of the task `text`.


class Task(NamedTuple):
    records: list[Record]
    scorer: Scorer | None  # None if nothing says what is right.
    about: dict[str, Any]  # For the report: enough to make the same task again.

    def score(self, record: Record, text: str) -> float | None:
        return checked_score(self.scorer, record, text) if self.scorer else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """The flags of the same names."""

    task: str  # The kind of the model's data, or a file.
    scorer: str | None = None
    judge: str | None = None
    limit: int | None = None
    blanks: int | None = None
    revise: bool = False
    wrong: tuple[int, int] | None = None
    split: str | None = None
    seed: int = 0


def load_task(model: LanguageModel, options: TaskOptions) -> Task:
    name, kind = options.task, model.config.data.kind
    if name in _BUILT_IN and name != kind:
        raise InputError(f"the task {name} is not for a model of {kind}; use {kind}, or a file")
    if name != kind and not Path(name).exists():
        raise InputError(f"the task {name} is no file; give --task {kind} or a file of prompts")
    for misplaced, use in [
        (
            options.blanks and (name != "sudoku" or options.revise),
            "--blanks is for generated puzzles",
        ),
        (
            options.wrong and (name != "sudoku" or not options.revise),
            "--wrong is for generated drafts",
        ),
        (options.split and name != kind, "--split is not for a file"),
        (options.revise and name in ("text", "arithmetic"), f"--revise is not for --task={name}"),
        (options.judge and (options.scorer or options.revise), "--judge is a scorer of its own"),
    ]:
        if misplaced:
            raise InputError(f"{use}; leave it out here")

    records, about = _BUILT_IN.get(name, _file)(model, options)
    scorer = options.scorer
    if not scorer and not options.judge:
        if kind == "sudoku" and not options.revise:
            scorer = "sudoku"
        elif any(expected(record.fields) is not None for record in records):
            scorer = "exact"
    if scorer == "exact":
        check_answers(records)
    function = make_scorer(scorer, options.judge, kind == "sudoku" and not options.revise)
    content = json.dumps([record[:2] for record in records], sort_keys=True)
    about |= {"scorer": scorer, "judge": options.judge, "revise": options.revise}
    about |= {"n": len(records), "sha256": fingerprint(content)}
    return Task(records, function, {"name": name, **about})


def _file(model: LanguageModel, options: TaskOptions) -> tuple[list[Record], dict[str, Any]]:
    return read_prompts(model, options.task)[: options.limit], {}


def _grids(model: LanguageModel, options: TaskOptions) -> tuple[list[Record], dict[str, Any]]:
    cells, count, split = model.config.data.length, options.limit or 500, options.split or "test"
    blanks = options.blanks or sudoku.usual_blanks(cells)
    wrong = options.wrong or ((4, 20) if cells == 81 else (1, 2))
    if (most := max(blanks, wrong[1])) > cells:
        raise InputError(f"a grid has {cells} cells and no room for {most}; use fewer")
    if options.revise:
        drafts = sudoku.random_drafts(count, cells, wrong, split, options.seed)
        examples = [(draft, {"answer": truth}) for draft, truth in drafts]
    else:
        examples = [
            (p, {}) for p in sudoku.random_puzzles(count, cells, blanks, split, options.seed)
        ]
    records = [Record(*example, f"puzzle {i}") for i, example in enumerate(examples, 1)]
    return records, {"split": split} | ({"wrong": wrong} if options.revise else {"blanks": blanks})


def _problems(model: LanguageModel, options: TaskOptions) -> tuple[list[Record], dict[str, Any]]:
    split = options.split or "test"
    return problem_pairs(model.config, options.limit or 500, split, options.seed), {"split": split}


def _snippets(model: LanguageModel, options: TaskOptions) -> tuple[list[Record], dict[str, Any]]:
    """Prompts from the held-out data: its first half for validation, its second for the test."""
    data, split = held_out(model, "give --task a file of prompts"), options.split or "test"
    half = data[: len(data) // 2] if split == "validation" else data[len(data) // 2 :]
    if half and not isinstance(half, str):
        return half[: options.limit or 100], {"split": split}
    starts = np.random.default_rng(options.seed).permutation(len(half) // PROMPT_CHARACTERS)
    if not len(starts):
        raise InputError("the held-out text is too short for prompts; give --task a file of them")
    prompts = [
        str(half)[i * PROMPT_CHARACTERS :][:PROMPT_CHARACTERS]
        for i in starts[: options.limit or 100]
    ]
    return [Record(p, {}, f"prompt {i}") for i, p in enumerate(prompts, 1)], {"split": split}


_BUILT_IN = {"sudoku": _grids, "arithmetic": _problems, "text": _snippets}
