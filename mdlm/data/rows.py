"""Rows of tokens, as they are stored and as a loss takes them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Integer

from mdlm.data.tokenizers import Ids
from mdlm.sizes import round_up


class Batch(NamedTuple):
    """Clean rows, on the host or on devices."""

    tokens: Int[np.ndarray, "B L"]
    present: Bool[np.ndarray, "B L"]  # False at padding.
    targets: Bool[np.ndarray, "B L"]  # What may be noised and scored: no prompt, no padding.

    @classmethod
    def of(
        cls, tokens: Integer[np.ndarray, "B L"], prompt_length: int | Int[np.ndarray, " B"] = 0
    ) -> "Batch":
        """Rows in which -1 marks padding."""
        present = tokens >= 0
        targets = present & (np.arange(tokens.shape[1]) >= np.reshape(prompt_length, (-1, 1)))
        return cls(np.where(present, tokens, 0).astype(np.int32), present, targets)

    def answers(self, eos_id: int) -> Bool[np.ndarray, "B L"]:
        """The targets without the fill that follows an answer's EOS."""
        return self.targets & (np.cumsum(self.tokens == eos_id, axis=1) <= 1)


class Examples(NamedTuple):
    tokens: Integer[np.ndarray, "N L"]  # -1 marks padding.
    prompt_lengths: Int[np.ndarray, " N"]
    blanks: Bool[np.ndarray, "N L"] | None = None  # Of puzzles, whose other cells are given.

    @classmethod
    def of(cls, tokens: Integer[np.ndarray, "N L"], prompt_length: int = 0) -> "Examples":
        return cls(tokens, np.broadcast_to(prompt_length, len(tokens)))

    def batch(self, rows: Any = slice(None)) -> Batch:
        batch = Batch.of(self.tokens[rows], self.prompt_lengths[rows])
        return batch if self.blanks is None else batch._replace(targets=self.blanks[rows])


def cut_into_rows(ids: Ids, length: int) -> Int[np.ndarray, "N L"]:
    """Every token once. The last row is padded with -1."""
    padding = round_up(len(ids), length) - len(ids)
    return np.pad(ids.astype(np.int32), (0, padding), constant_values=-1).reshape(-1, length)
