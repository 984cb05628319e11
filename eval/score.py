"""Compares the quality and cost of samplers on the same examples."""

import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from mdlm.core.errors import InputError
from mdlm.core.progress import progress
from mdlm.core.sizes import USUAL_BATCH
from mdlm.eval.choices import choose
from mdlm.eval.entries import Entry
from mdlm.eval.intervals import Scores, pass_at, score_interval, student_interval
from mdlm.eval.journal import Journal
from mdlm.eval.provenance import provenance
from mdlm.eval.tasks import Task
from mdlm.inference.control.request import Controls
from mdlm.inference.decoding import TimedBatch
from mdlm.inference.generation import make_decoder
from mdlm.inference.judge import Judge
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.scorers import expected
from mdlm.inference.templates import make_templates
from mdlm.parallel import hosts

Result = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The generation options of an evaluation, named as their flags are."""

    max_tokens: int | None = None
    stop: Sequence[str | int] = ()
    seed: int = 0
    batch_size: int | None = None
    controls: Controls = dataclasses.field(default_factory=Controls)


def score_samplers(
    model: LanguageModel,
    task: Task,
    entries: Sequence[Entry],
    request: Request,
    journal: Journal | None = None,
) -> dict[str, Any]:
    """Returns the report. Each `difference` is paired by example, against the first sampler.

    With several models, it is against the same sampler on the first model.
    """
    if task.scorer is None:
        raise InputError(
            f"the task {task.about['name']} has no `answer` field, and no `response`; "
            "name a --scorer or a --judge"
        )
    results: list[Result] = []
    several = len({entry.model.origin["path"] for entry in entries}) > 1
    for entry in entries:
        alike = (r for r in results if not several or entry.sampler.describe().items() <= r.items())
        results.append(measure(task, entry, request, next(alike, None), journal))
    return describe_run(model, task, request) | {"samplers": results}


def describe_run(model: LanguageModel, task: Task, request: Request) -> dict[str, Any]:
    asked = dataclasses.asdict(request) | {"controls": request.controls.to_json()}
    asked["batch_size"] = request.batch_size or USUAL_BATCH  # Each sampler's result has its own.
    return {**provenance(model), "task": task.about, **asked}


def _batches(task: Task, entry: Entry, request: Request, first: int) -> Iterator[TimedBatch]:
    model, chat = entry.model, task.about["chat"]
    if task.choices:
        return choose(model, task.records[first:], task.choices, chat, request.seed)
    options = {"revise": task.about["revise"], "chat": chat, "max_tokens": request.max_tokens}
    templates = make_templates(
        model.description, task.records, negative_prompt=request.controls.negative_prompt, **options
    )
    length = model.description.length
    if long := sum(template.context > length for template in templates):
        note = f"{long} prompts are longer than the {length} tokens that the model attends to"
        tqdm.write(note, file=sys.stderr)
    decoder = make_decoder(model, entry.sampler, request.stop, request.seed, request.controls)
    return decoder.batches(templates, request.batch_size, first)


def _scored(task: Task, batch: TimedBatch, first: int) -> dict[str, Any]:
    outputs = [
        each.to_json({}) | {"score": task.score(task.records[index], each.text)}
        for index, each in enumerate(batch.generations, first)
    ]
    return {"outputs": outputs, "seconds": batch.seconds, "compile_seconds": batch.compile_seconds}


def _outputs(task: Task, entry: Entry, request: Request, journal: Journal) -> list[dict[str, Any]]:
    """Returns the scored batches. It reuses those in the journal and generates the rest."""
    job = [describe_run(entry.model, task, request), entry.sampler.describe()]
    batches = hosts.from_first(lambda: journal.batches(job))
    done = sum(len(batch["outputs"]) for batch in batches)
    with progress(
        desc=entry.name, initial=done, total=len(task.records), unit="row", leave=False
    ) as bar:
        for batch in _batches(task, entry, request, done):
            # All hosts use the first one's scores and times, since calibration branches on them.
            batches.append(hosts.from_first(functools.partial(_scored, task, batch, done)))
            journal.add(job, batches[-1])
            done += len(batch.generations)
            bar.update(len(batch.generations))
    return batches


def measure(
    task: Task,
    entry: Entry,
    request: Request,
    reference: Result | None,
    journal: Journal | None = None,
) -> Result:
    """Returns one sampler's result. Without a scorer, it scores agreement with `reference`."""
    batches = _outputs(task, entry, request, journal or Journal())
    outputs = [output for batch in batches for output in batch["outputs"]]
    if task.scorer is None:
        for output, agreed in zip(
            outputs, reference["outputs"] if reference else outputs, strict=True
        ):
            output["score"] = float(output["text"] == agreed["text"])
    seconds, compile_seconds = (
        _column(batches, field).sum() for field in ("seconds", "compile_seconds")
    )
    # The samples of one example are not independent, so each example is one observation.
    both = outputs, reference["outputs"] if reference else outputs
    samples, theirs = (example_scores(x, task.about["num_samples"]) for x in both)
    scores, difference = samples.mean(axis=1), (samples - theirs).mean(axis=1)
    return {
        "name": entry.name,
        "series": entry.series,
        "checkpoint": entry.model.origin,
        **entry.sampler.describe(),
        "approximate": entry.sampler.approximate,
        "n": len(outputs),
        "batch_size": max(len(batch["outputs"]) for batch in batches),
        "score": scores.mean(),
        "interval": score_interval(scores),
        "reference": reference and reference["name"],
        "difference": difference.mean(),
        "difference_interval": student_interval(difference),
        **_beside_the_score(task, [output["text"] for output in outputs], samples),
        "unparsed": sum(output["score"] is None for output in outputs),
        "capped": sum(output["finish"] == "step_cap" for output in outputs),
        **{cost: _column(outputs, cost).mean() for cost in ("passes", "positions", "tokens")},
        "seconds": seconds,
        "tokens_per_second": _column(outputs, "tokens").sum() / seconds,
        "compile_seconds": compile_seconds,
        "outputs": outputs,
    }


def _beside_the_score(
    task: Task, texts: Sequence[str], samples: Float[np.ndarray, "N K"]
) -> dict[str, Any]:
    """Returns extra metrics: a judge's summary, pass@k, or the characters fixed and broken."""
    if isinstance(task.scorer, Judge):
        return task.scorer.summary(texts, samples.ravel().tolist())
    if (count := samples.shape[1]) > 1 and np.isin(samples, (0, 1)).all():
        return {
            "pass_at": {
                str(k): pass_at(samples, k) for k in sorted({1, 10, 100, count}) if k <= count
            }
        }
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


def example_scores(outputs: Sequence[dict[str, Any]], samples: int) -> Float[np.ndarray, "N K"]:
    return _column(outputs, "score").reshape(-1, samples)


def _column(outputs: Sequence[dict[str, Any]], field: str) -> Scores:
    return np.array([output[field] or 0 for output in outputs], float)  # None counts as 0.
