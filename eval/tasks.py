"""Loads evaluation tasks. A task is a list of prompts and a scorer."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mdlm import tasks
from mdlm.core.errors import InputError
from mdlm.core.plugins import is_plugin
from mdlm.data.files import Reading, Record
from mdlm.eval.benchmarks import Choices, prompts
from mdlm.eval.held_out import held_out
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.scorers import check_answers, checked_score, expected, make_scorer
from mdlm.tasks import Request, Scorer, fingerprint, task_of

PROMPT_CHARACTERS = 24  # The length of a prompt in the task `text`.
_PROMPT_TOKENS = 2**22  # Those prompts are drawn from this many held-out tokens.
_FOR_BENCHMARKS = "data", "shots", "shots_from", "template", "run_code"


class Task(NamedTuple):
    records: list[Record]
    scorer: Scorer | None  # None if the task has no answers or scorer.
    about: dict[str, Any]  # The report's description of the task, enough to rebuild it.
    choices: Choices | None = None  # Set for a multiple-choice task.

    def score(self, record: Record, text: str) -> float | None:
        return checked_score(self.scorer, record, text) if self.scorer else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """The options that select a task, named as their flags are."""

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
    columns: str | None = None
    num_samples: int = 1
    data: str | None = None
    shots: int | None = None
    shots_from: str | None = None
    template: str | None = None
    run_code: bool = False

    @property
    def reading(self) -> Reading:
        return Reading(self.encoding or "utf-8", self.columns or "", self.chat)


def is_users_task(name: str) -> bool:
    return is_plugin(name) and not (prompts.find(name) or Path(name).exists())


def load_task(model: LanguageModel, options: TaskOptions) -> Task:
    name, kind = options.task, model.config.data.kind
    benchmark, protocol = prompts.find(name) or (None, None)
    own, built_in = model.description.task, name in tasks.names()
    if is_users_task(name):  # Naming it here is what allows it to be imported.
        own, kind, built_in = task_of(model.config, name), name, True
    for_text, puzzles = benchmark or name == "empty", name == kind and own.fills_blanks
    if (for_text and not own.reads_files) or (built_in and name != kind):
        raise InputError(f"the task {name} is not for a model of {kind}; use {kind}, or a file")
    if not (for_text or built_in or Path(name).exists()):
        known = ", ".join([kind, *(["empty", *prompts.BENCHMARKS] if own.reads_files else [])])
        raise InputError(f"the task {name} is no file; give --task {known} or a file of prompts")
    usual = TaskOptions(task=name)
    flags = [flag for flag in _FOR_BENCHMARKS if getattr(options, flag) != getattr(usual, flag)]
    for misplaced, use in [
        (
            options.blanks and (not puzzles or options.revise),
            "--blanks is for generated puzzles",
        ),
        (
            options.wrong and not (puzzles and options.revise),
            "--wrong is for generated drafts",
        ),
        (options.split and name != kind, "--split is not for a file or a benchmark"),
        (flags and not benchmark, f"--{''.join(flags[:1])} is for gsm8k, humaneval and mmlu"),
        (
            options.revise and (for_text or built_in) and not puzzles,
            f"--revise is not for --task={name}",
        ),
        (options.judge and (options.scorer or options.revise), "--judge is a scorer of its own"),
    ]:
        if misplaced:
            raise InputError(f"{use}; leave it out here")

    if name == kind:
        records, about = _snippets(model, options) if own.reads_files else _generated(own, options)
    else:
        records, about = (_benchmark if benchmark else _empty if for_text else _file)(
            model, options
        )
    scorer, scorers = options.scorer, {} if options.revise else own.scorers
    if not (scorer or options.judge or benchmark):
        if scorers:
            scorer = next(iter(scorers))
        elif any(expected(record.fields) is not None for record in records):
            scorer = "exact"
    if scorer == "exact":
        check_answers(records)
    function = make_scorer(scorer, options.judge, scorers)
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
    """Loads a benchmark. Without `shots_from`, local `data` supplies its own few-shot examples."""
    found = prompts.find(options.task)
    assert found is not None
    (benchmark, protocol), reading = found, options.reading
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
    examples = prompts.read_examples(benchmark, data, reading)
    solved = prompts.read_examples(benchmark, pool, reading) if shots and pool != data else examples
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
    records = model.description.task.read_prompts(options.task, options.reading)
    return [*records][: options.limit], {}


def _generated(task: tasks.Task, options: TaskOptions) -> tuple[list[Record], dict[str, Any]]:
    which = options.limit or 500, options.split or "test", options.seed
    request = Request(*which, options.blanks, options.revise, options.wrong)
    return task.examples(request)


def _snippets(model: LanguageModel, options: TaskOptions) -> tuple[list[Record], dict[str, Any]]:
    """Returns held-out prompts, from the first half for validation and the second for the test."""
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
