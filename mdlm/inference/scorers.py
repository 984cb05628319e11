"""Scorers map a generated text and its example to a score, or to None if it is unparsable."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mdlm import tasks
from mdlm.core.errors import InputError
from mdlm.core.plugins import load_function, users_code
from mdlm.data.files import Record
from mdlm.data.layouts import response_of
from mdlm.inference.judge import Judge
from mdlm.inference.loading import load
from mdlm.tasks import Scorer


def make_scorer(name: str | None, judge: str | None, own: Mapping[str, Scorer]) -> Scorer | None:
    """Returns a scorer: `exact`, one of the task's `own`, `module:function`, or a `judge` model."""
    if judge:
        return Judge(load(judge))
    if not name:
        return None
    if name not in own and any(name in tasks.named(task).scorers for task in tasks.names()):
        raise InputError(
            f"the scorer {name} is for another task's prompts; use exact or module:function"
        )
    return {"exact": exact, **own}.get(name) or load_function(name)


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
    """Raises `InputError` if an example has no answer for `exact` to compare with."""
    for record in records:
        if expected(record.fields) is None:
            raise InputError(
                f"{record.where}: no `answer` field; add one or a `response`, or name a scorer"
            )


def expected(example: dict[str, Any]) -> Any:
    return example.get("answer", response_of(example))


def exact(text: str, example: dict[str, Any]) -> bool:
    """Returns whether the text equals the `answer` or `response`, ignoring outer whitespace."""
    return text.strip() == str(expected(example)).strip()
