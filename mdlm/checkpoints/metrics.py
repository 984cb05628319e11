"""Reads a run's logged metrics, and finds its best step."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from mdlm.checkpoints.run_folder import LOGS, Run
from mdlm.core.errors import explained

# The metrics that can choose the best step, in order of preference. 1 means that higher is better.
SIGNS = {
    "validation_score": 1,
    "validation_tokens_per_pass": 1,
    "validation_bits_per_answer_token": -1,
    "validation_bits_per_token": -1,
}

Line = Mapping[str, Any]


def read_metrics(run: Run) -> list[dict[str, Any]]:
    """Returns the whole lines of `metrics.jsonl`. A job that is running may be amid another."""
    path = run.path / LOGS[0]
    with explained(f"{path} is damaged", "restore it", ValueError):
        return [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []


def best_metric(run: Run, lines: Iterable[Line]) -> str | None:
    """Returns the metric that `train.best_metric` chooses, if `lines` have it."""
    logged, wanted = {name for line in lines for name in line}, run.config.train.best_metric
    return next((name for name in SIGNS if name in logged and wanted in ("auto", name)), None)


def best_line(lines: Iterable[Line], metric: str | None) -> Line | None:
    """Returns the line with the best value of `metric`. Of equal ones, it is the latest."""
    measured = (line for line in lines if metric in line)
    return max(
        measured, key=lambda x: (SIGNS[str(metric)] * x[str(metric)], x["step"]), default=None
    )


def best_step(run: Run, lines: list[Any], among: Iterable[int]) -> int | None:
    steps = set(among)
    line = best_line((x for x in lines if x["step"] in steps), best_metric(run, lines))
    return line["step"] if line else None
