"""Compares a `score` report with a stored one, example by example."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdlm.core.errors import InputError, check_format, explained, suggest
from mdlm.data.files import read_text
from mdlm.eval.intervals import is_a_drop, student_interval
from mdlm.eval.provenance import FORMAT
from mdlm.eval.score import Result, example_scores
from mdlm.eval.tasks import Task

_SAME = {"sha256": "examples", "scorer": "scorer", "judge": "judge", "num_samples": "num_samples"}


def _read_report(path: str, encoding: str | None) -> Any:
    """Reads a report as `--output` writes it, whatever the task's encoding, or else in that one."""
    if encoding is None:
        return json.loads(read_text(path))
    try:
        return _read_report(path, None)
    except ValueError:
        return json.loads(read_text(path, encoding))


class Baseline:
    """A stored report to compare with. It raises at once if the report is not comparable."""

    def __init__(
        self, path: str, task: Task, names: Sequence[str], encoding: str | None = None
    ) -> None:
        self._path, self._samples = path, task.about["num_samples"]
        if task.about["n"] < 6:
            raise InputError("under six examples, no drop is beyond noise; score more")
        foreign = f"{path} is no report of `score`", "store one with --output"
        with explained(*foreign, ValueError, LookupError, TypeError, RecursionError):
            report = _read_report(path, encoding)
            check_format(path, report["format"], FORMAT)
            if other := [_SAME[k] for k in _SAME if report["task"][k] != task.about[k]]:
                raise InputError(
                    f"{path} differs in its {other[0]}; give the --task, --limit, --seed and "
                    "scorer that made it, or store a new report"
                )
            self._scores = {
                result["name"]: example_scores(result["outputs"], self._samples)
                .mean(axis=1)
                .reshape(task.about["n"])
                for result in report["samplers"]
            }
        for name in names:
            if name not in self._scores:
                raise InputError(f"{path} has no sampler {name!r}; {suggest(name, self._scores)}")

    def compare(self, result: Result) -> dict[str, Any]:
        then = self._scores[result["name"]]
        differences = example_scores(result["outputs"], self._samples).mean(axis=1) - then
        return {
            "path": self._path,
            "score": then.mean(),
            "difference": differences.mean(),
            "difference_interval": student_interval(differences),
            "worse": int(np.sum(differences < 0)),
            "better": int(np.sum(differences > 0)),
            "dropped": is_a_drop(differences),
        }
