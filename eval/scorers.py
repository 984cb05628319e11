"""A scorer maps a generated text and its example's fields to a score, or None if unparsed."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from mdlm.data import sudoku
from mdlm.data.sources import Batch, cut_into_rows
from mdlm.errors import InputError
from mdlm.generation import LanguageModel
from mdlm.likelihood import row_bounds
from mdlm.prompts import BUCKET

Scorer = Callable[[str, dict[str, Any]], Any]


def exact(text: str, example: dict[str, Any]) -> bool:
    """Whether the text is the example's `answer`, white space at the ends aside."""
    return text.strip() == str(example["answer"]).strip()


def valid_sudoku(text: str, example: dict[str, Any]) -> bool:
    return sudoku.solves(text, sudoku.parse_puzzle(example["prompt"], len(text)))


def judged_by(judge: LanguageModel) -> Scorer:
    """A lower bound on log2 p(text | prompt) per byte, under another model."""
    if judge.config.data.kind != "text":
        raise InputError("the judge is a Sudoku model; name the run folder of a text model")

    def log_likelihood(text: str, example: dict[str, Any]) -> float:
        prompt, answer = (judge.tokenizer.encode(part) for part in (example["prompt"], text))
        ids = np.concatenate([prompt, answer]).astype(np.int32)
        if not len(answer):
            raise InputError(
                "an empty sample has no likelihood to judge; use other prompts or stops"
            )
        length = min(len(ids) + -len(ids) % BUCKET, judge.config.data.length)
        rows = Batch.of(cut_into_rows(ids, length))
        rows.targets.flat[: len(prompt)] = False
        nats = row_bounds(judge.denoiser, rows, 16, 1, seed=0).mean(axis=0).sum()
        return -nats / math.log(2) / len(text.encode())

    return log_likelihood


def character_entropy(text: str) -> float:
    """In bits. Repetition is likely under any judge, and this shows it."""
    return float(stats.entropy(list(collections.Counter(text).values()), base=2)) if text else 0.0
