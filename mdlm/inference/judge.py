"""Scores a text by its likelihood under another model."""

import collections
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from mdlm.core.errors import InputError
from mdlm.data.files import Record
from mdlm.data.pairs import Pair, continued
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.likelihood import longest_pair, score_continuations


def entropy(items: Iterable[Hashable], base: float = 2) -> float:
    """Returns the entropy of a sample's own counts. It exposes repetition, which judges favour."""
    counts = list(collections.Counter(items).values())
    return float(stats.entropy(counts, base=base)) if counts else 0.0


def repeated_share(tokens: Sequence[int], n: int = 4) -> float:
    """Returns the share of a sample's n-grams that occurred earlier in it."""
    grams = [tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1)]
    return 1 - len({*grams}) / len(grams) if grams else 0.0


class Judge:
    """Scores log2 p(text | prompt) per byte, exactly for a causal model and else by a bound.

    An empty text counts as one byte, with the likelihood of EOS.
    """

    def __init__(self, model: LanguageModel) -> None:
        if not (task := model.description.task).reads_files:
            raise InputError(f"the judge was trained on {task.name}; name a text model")
        self._model = model

    def __call__(self, text: str, example: dict[str, Any]) -> float:
        tokenizer = self._model.tokenizer
        ids, prompt = continued(Record(example["prompt"], {}, ""), text, tokenizer)
        ids, length = ids + [tokenizer.eos_id] * (prompt == len(ids)), longest_pair(self._model)
        rows = [
            Pair(ids[start : start + length], max(prompt - start, 0))
            for start in range(prompt // length * length, len(ids), length)
        ]
        nats = sum(each.nats for each in score_continuations(self._model, rows))
        return -nats / math.log(2) / (len(text.encode()) or 1)

    def summary(self, texts: Sequence[str], scores: Sequence[float]) -> dict[str, float]:
        """Returns the generative perplexity, and the diversity needed to interpret it."""
        tokens = [self._model.tokenizer.encode(text) for text in texts]
        bits = -np.dot(scores, [len(text.encode()) or 1 for text in texts])
        return {
            "perplexity": float(2 ** (bits / sum(len(ids) or 1 for ids in tokens))),
            "entropy": float(np.mean([entropy(text) for text in texts])),
            "token_entropy": float(np.mean([entropy(ids, math.e) for ids in tokens])),
            "repeated_4grams": float(np.mean([*map(repeated_share, tokens)])),
        }
