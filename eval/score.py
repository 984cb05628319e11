"""Samplers side by side on the same examples: quality, and what it cost."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from mdlm.errors import InputError
from mdlm.eval.entries import Entry
from mdlm.eval.intervals import Scores, score_interval, student_interval
from mdlm.eval.provenance import provenance
from mdlm.eval.tasks import Task
from mdlm.generation import LanguageModel, make_decoder, make_templates
from mdlm.scorers import character_entropy, expected

Result = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The flags of the same names."""

    max_tokens: int | None = None
    stop: Sequence[str | int] = ()
    seed: int = 0
    batch_size: int = 32


def score_samplers(
    model: LanguageModel, task: Task, entries: Sequence[Entry], request: Request
) -> dict[str, Any]:
    """The report. Each `difference` is example by example, and from the first sampler.

    Among several models, it is from the same sampler on the first model.
    """
    if task.scorer is None:
        raise InputError(
            f"the task {task.about['name']} has no `answer` field, and no `response`; "
            "name a --scorer or a --judge"
        )
    results: list[Result] = []
    several = len({entry.model.origin["path"] for entry in entries}) > 1
    for entry in entries:
        alike = (r for r in results if not several or _settings(entry).items() <= r.items())
        results.append(measure(task, entry, request, next(alike, None)))
    return describe_run(model, task, request) | {"samplers": results}


def _settings(entry: Entry) -> Result:
    rules = [type(rule).__name__ for rule in entry.sampler.rules]
    return {"rules": rules, "settings": entry.sampler.settings()}


def describe_run(model: LanguageModel, task: Task, request: Request) -> dict[str, Any]:
    return {**provenance(model), "task": task.about, **dataclasses.asdict(request)}


def measure(task: Task, entry: Entry, request: Request, reference: Result | None) -> Result:
    """One sampler's result. Without a scorer, its score is agreement with the reference."""
    model, revise = entry.model, task.about["revise"]
    templates = make_templates(model, task.records, revise=revise, max_tokens=request.max_tokens)
    decoder = make_decoder(model, entry.sampler, request.stop, request.seed)
    outputs: list[dict[str, Any]] = []
    seconds = compile_seconds = 0.0
    with tqdm(desc=entry.name, total=len(templates), unit="row", leave=False) as bar:
        for batch in decoder.batches(templates, request.batch_size):
            for index, generation in enumerate(batch.generations, len(outputs)):
                score = task.score(task.records[index], generation.text)
                if task.scorer is None:
                    agreed = reference["outputs"][index]["text"] if reference else generation.text
                    score = float(generation.text == agreed)
                outputs.append(generation.to_json({}) | {"score": score})
            seconds += batch.seconds
            compile_seconds += batch.compile_seconds
            bar.update(len(batch.generations))
    scores = _column(outputs, "score")
    difference = scores - _column(reference["outputs"] if reference else outputs, "score")
    return {
        "name": entry.name,
        "series": entry.series,
        "checkpoint": model.origin,
        **_settings(entry),
        "approximate": entry.sampler.approximate,
        "n": len(outputs),
        "score": scores.mean(),
        "interval": score_interval(scores),
        "reference": reference and reference["name"],
        "difference": difference.mean(),
        "difference_interval": student_interval(difference),
        **_beside_the_score(task, [output["text"] for output in outputs]),
        "unparsed": sum(output["score"] is None for output in outputs),
        "capped": sum(output["finish"] == "step_cap" for output in outputs),
        **{cost: _column(outputs, cost).mean() for cost in ("passes", "positions", "tokens")},
        "seconds": seconds,
        "tokens_per_second": _column(outputs, "tokens").sum() / seconds,
        "compile_seconds": compile_seconds,
        "outputs": outputs,
    }


def _beside_the_score(task: Task, texts: Sequence[str]) -> dict[str, Any]:
    """A judged score needs the entropy, and a repair the characters that it fixed and broke."""
    if task.about["judge"]:
        return {"entropy": np.mean([character_entropy(text) for text in texts])}
    if not task.about["revise"] or task.about["scorer"] != "exact":
        return {}
    rights = [
        (before == truth, after == truth)
        for record, text in zip(task.records, texts, strict=True)
        for before, after, truth in zip(
            record.prompt, text, str(expected(record.fields)), strict=False
        )
    ]
    return {"fixed": rights.count((False, True)), "broken": rights.count((True, False))}


def _column(outputs: Sequence[dict[str, Any]], field: str) -> Scores:
    return np.array([output[field] or 0 for output in outputs], float)  # Unparsed scores 0.
