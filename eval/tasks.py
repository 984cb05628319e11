"""A task is a list of prompts and a scorer."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mdlm.core.errors import InputError
from mdlm.data.files import Record
from mdlm.eval.benchmarks import Choices, prompts
from mdlm.eval.held_out import held_out
from mdlm.inference.generation import LanguageModel
from mdlm.inference.scorers import Scorer, check_answers, checked_score, expected, make_scorer
from mdlm.inference.templates import read_prompts
from mdlm.tasks import sudoku
from mdlm.training.sources import fingerprint, problem_pairs

PROMPT_CHARACTERS = 24  # Of the task `text`.
_PROMPT_TOKENS = 2**22  # They are drawn from this much of the held-out data.
_FOR_BENCHMARKS = "data", "shots", "shots_from", "template", "run_code"


class Task(NamedTuple):
    records: list[Record]
    scorer: Scorer | None  # None if nothing says what is right.
    about: dict[str, Any]  # For the report: enough to make the same task again.
    choices: Choices | None = None  # If the likeliest of them is the answer.

    def score(self, record: Record, text: str) -> float | None:
        return checked_score(self.scorer, record, text) if self.scorer else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """The flags of the same names."""

    task: str  # The kind of the model's data, a benchmark, `empty`, or a file.
    scorer: str | None = None
    judge: str | None = None
    limit: int | None = None
    blanks: int | None = None
    revise: bool = False
    wrong: tuple[int, int] | None = None
    split: str | None = None
    seed: int = 0
    chat: bool = False
    encoding: str | None = None
    num_samples: int = 1
    data: str | None = None
    shots: int | None = None
    shots_from: str | None = None
    template: str | None = None
    run_code: bool = False


def load_task(model: LanguageModel, options: TaskOptions) -> Task:
    name, kind = options.task, model.config.data.kind
    benchmark, protocol = prompts.find(name) or (None, None)
    needed = "text" if benchmark or name == "empty" else name if name in _BUILT_IN else kind
    if needed != kind:
        raise InputError(f"the task {name} is not for a model of {kind}; use {kind}, or a file")
    if not (benchmark or name in _BUILT_IN or Path(name).exists()):
        known = ", ".join([kind, *(["empty", *prompts.BENCHMARKS] if kind == "text" else [])])
        raise InputError(f"the task {name} is no file; give --task {known} or a file of prompts")
    usual = TaskOptions(task=name)
    flags = [flag for flag in _FOR_BENCHMARKS if getattr(options, flag) != getattr(usual, flag)]
    for misplaced, use in [
        (
            options.blanks and (name != "sudoku" or options.revise),
            "--blanks is for generated puzzles",
        ),
        (
            options.wrong and (name != "sudoku" or not options.revise),
            "--wrong is for generated drafts",
        ),
        (options.split and name != kind, "--split is not for a file or a benchmark"),
        (flags and not benchmark, f"--{''.join(flags[:1])} is for gsm8k, humaneval and mmlu"),
        (
            options.revise and (benchmark or name in ("text", "arithmetic", "empty")),
            f"--revise is not for --task={name}",
        ),
        (options.judge and (options.scorer or options.revise), "--judge is a scorer of its own"),
    ]:
        if misplaced:
            raise InputError(f"{use}; leave it out here")

    records, about = (_benchmark if benchmark else _BUILT_IN.get(name, _file))(model, options)
    scorer = options.scorer
    if not (scorer or options.judge or benchmark):
        if kind == "sudoku" and not options.revise:
            scorer = "sudoku"
        elif any(expected(record.fields) is not None for record in records):
            scorer = "exact"
    if scorer == "exact":
        check_answers(records)
    function = make_scorer(scorer, options.judge, kind == "sudoku" and not options.revise)
    function = function or (benchmark.scorer if benchmark else None)
    content = json.dumps([record[:2] for record in records], sort_keys=True, default=str)
    about |= {
        field: getattr(options, field) for field in ("judge", "revise", "chat", "num_samples")
    }
    about |= {"chat_template": model.tokenizer.chat_template} if options.chat else {}
    if arguments := options.chat and model.tokenizer.chat_template_kwargs:
        about["chat_template_kwargs"] = arguments
    about = {
        "name": name,
        **about,
        "scorer": scorer,
        "n": len(records),
        "sha256": fingerprint(content),
    }
    choices = protocol.choices if protocol else None
    return Task([r for r in records for _ in range(options.num_samples)], function, about, choices)


def _benchmark(model: LanguageModel, options: TaskOptions) -> tuple[list[Record], dict[str, Any]]:
    """Local `data` without `shots_from` is its own pool of shots."""
    found = prompts.find(options.task)
    assert found is not None
    (benchmark, protocol), encoding = found, options.encoding or "utf-8"
    if benchmark.runs_code and not (options.run_code or options.scorer or options.judge):
        raise InputError(
            "this task runs the code that the model writes, which can do all that you can; "
            "in a container or a machine that you can lose, add --run_code"
        )
    shots = protocol.shots if options.shots is None else options.shots
    if shots and not benchmark.shot_source:
        raise InputError(f"{options.task} takes no shots; leave out --shots")
    data, pool = (
        options.data or benchmark.source,
        options.shots_from or options.data or benchmark.shot_source,
    )
    examples = prompts.read_examples(benchmark, data, encoding)
    solved = (
        prompts.read_examples(benchmark, pool, encoding) if shots and pool != data else examples
    )
    template = options.template.replace("\\n", "\n") if options.template else benchmark.template
    records = prompts.with_shots(
        benchmark, prompts.limited(examples, options.limit), solved, shots, template
    )
    return records, {
        "data": data,
        "shots": shots,
        "shots_from": pool if shots else None,
        "template": template,
    }


def _empty(model: LanguageModel, options: TaskOptions) -> tuple[list[Record], dict[str, Any]]:
    return [Record("", {}, f"sample {i + 1}") for i in range(options.limit or 100)], {}


def _file(model: LanguageModel, options: TaskOptions) -> tuple[list[Record], dict[str, Any]]:
    return [*read_prompts(model, options.task, options.encoding)][: options.limit], {}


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
    halves = held_out(model, "give --task a file of prompts").split(0.5)
    split, count = options.split or "test", options.limit or 100
    half = halves[split == "test"]
    if half.paired and half.size:
        return list(map(half.example, range(min(half.size, count)))), {"split": split}
    text = "" if half.paired else half.text(slice(_PROMPT_TOKENS))
    starts = np.random.default_rng(options.seed).permutation(len(text) // PROMPT_CHARACTERS)
    if not len(starts):
        raise InputError("the held-out text is too short for prompts; give --task a file of them")
    texts = [text[i * PROMPT_CHARACTERS :][:PROMPT_CHARACTERS] for i in starts[:count]]
    return [Record(p, {}, f"prompt {i}") for i, p in enumerate(texts, 1)], {"split": split}


_BUILT_IN = {"sudoku": _grids, "arithmetic": _problems, "text": _snippets, "empty": _empty}
