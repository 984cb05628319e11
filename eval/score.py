"""Samplers side by side on the same examples: quality, and what it cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from mdlm.eval.entries import Entry
from mdlm.eval.intervals import Scores, score_interval, student_interval
from mdlm.eval.provenance import provenance
from mdlm.eval.tasks import Task
from mdlm.generation import LanguageModel, make_templates, run_batches


def score_samplers(
    model: LanguageModel,
    task: Task,
    entries: Sequence[Entry],
    *,
    max_tokens: int | None = None,
    stop: Sequence[str | int] = (),
    seed: int = 0,
    batch_size: int = 32,
) -> dict[str, Any]:
    """The report. Each sampler's `difference` is from the first one, example by example."""
    templates = make_templates(model, task.records, max_tokens=max_tokens)
    results: list[dict[str, Any]] = []
    for name, series, sampler in entries:
        outputs: list[dict[str, Any]] = []
        seconds = compile_seconds = 0.0
        with tqdm(desc=name, total=len(templates), unit="row", leave=False) as bar:
            for batch in run_batches(
                model, templates, sampler, stop=stop, seed=seed, batch_size=batch_size
            ):
                for generation in batch.generations:
                    score = task.score(task.records[len(outputs)], generation.text)
                    outputs.append(generation.to_json({}) | {"score": score})
                seconds += batch.seconds
                compile_seconds += batch.compile_seconds
                bar.update(len(batch.generations))
        scores = _column(outputs, "score")
        difference = scores - _column(results[0]["outputs"], "score") if results else 0 * scores
        results.append(
            {
                "name": name,
                "series": series,
                "rules": [type(rule).__name__ for rule in sampler.rules],
                "settings": sampler.settings(),
                "n": len(outputs),
                "score": scores.mean(),
                "interval": score_interval(scores),
                "difference": difference.mean(),
                "difference_interval": student_interval(difference),
                "unparsed": sum(output["score"] is None for output in outputs),
                "capped": sum(output["finish"] == "step_cap" for output in outputs),
                **{
                    cost: _column(outputs, cost).mean()
                    for cost in ("passes", "positions", "tokens")
                },
                "seconds": seconds,
                "compile_seconds": compile_seconds,
                "outputs": outputs,
            }
        )
    request = {"max_tokens": max_tokens, "stop": list(stop), "seed": seed, "batch_size": batch_size}
    return {**provenance(model), "task": task.about, **request, "samplers": results}


def _column(outputs: Sequence[dict[str, Any]], field: str) -> Scores:
    return np.array([output[field] or 0 for output in outputs], float)  # Unparsed scores 0.
