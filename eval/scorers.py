"""A scorer maps a generated text and its example's fields to a score, or None if unparsed."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from mdlm.data import sudoku
from mdlm.data.files import find_field
from mdlm.data.rows import Batch, cut_into_rows
from mdlm.errors import InputError
from mdlm.generation import LanguageModel
from mdlm.likelihood import bound_of, row_nats
from mdlm.sampling.denoiser import abilities
from mdlm.sizes import round_up

Scorer = Callable[[str, dict[str, Any]], Any]


def expected(example: dict[str, Any]) -> Any:
    return example[key] if (key := find_field(example, "answer", "response")) else None


def exact(text: str, example: dict[str, Any]) -> bool:
    """Whether the text is the example's `answer` or `response`, white space at the ends aside."""
    return text.strip() == str(expected(example)).strip()


def valid_sudoku(text: str, example: dict[str, Any]) -> bool:
    return sudoku.solves(text, sudoku.parse_puzzle(example["prompt"], len(text)))


def judged_by(judge: LanguageModel) -> Scorer:
    """log2 p(text | prompt) per byte under another model: exact if it is causal, else a bound."""
    if (kind := judge.config.data.kind) != "text":
        raise InputError(f"the judge was trained on {kind}; name the run folder of a text model")
    bound = None if "next_token" in abilities(judge.denoiser) else bound_of(judge)

    def log_likelihood(text: str, example: dict[str, Any]) -> float:
        prompt, answer = (judge.tokenizer.encode(part) for part in (example["prompt"], text))
        ids = np.concatenate([prompt, answer]).astype(np.int32)
        if not len(answer):
            raise InputError(
                "an empty sample has no likelihood to judge; use other prompts or stops"
            )
        length = min(round_up(len(ids)), judge.config.data.length)
        rows = Batch.of(cut_into_rows(ids, length))
        rows.targets.flat[: len(prompt)] = False
        nats = row_nats(judge.denoiser, bound, rows, draws=16, batch_size=1, seed=0)
        return -nats.mean(axis=0).sum() / math.log(2) / len(text.encode())

    return log_likelihood


def character_entropy(text: str) -> float:
    """In bits. Repetition is likely under any judge, and this shows it."""
    return float(stats.entropy(list(collections.Counter(text).values()), base=2)) if text else 0.0
