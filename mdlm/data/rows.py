"""Containers for rows of tokens: `Examples` for storage, and `Batch` for the losses."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Int, Integer

from mdlm.sampling import Query


class Batch(NamedTuple):
    """A batch of clean (not yet noised) rows, on the host or on devices."""

    tokens: Int[np.ndarray, "B L"]
    present: Bool[np.ndarray, "B L"]  # False at padding.
    targets: Bool[np.ndarray, "B L"]  # Positions to noise and score: not the prompt or padding.
    # Document ids. A token attends only within its own document.
    documents: Int[np.ndarray, "B L"] | None = None

    @classmethod
    def of(
        cls, tokens: Integer[np.ndarray, "B L"], prompt_length: int | Int[np.ndarray, " B"] = 0
    ) -> "Batch":
        """Builds a batch from rows in which -1 marks padding."""
        present = tokens >= 0
        targets = present & (np.arange(tokens.shape[1]) >= np.reshape(prompt_length, (-1, 1)))
        return cls(np.where(present, tokens, 0).astype(np.int32), present, targets)

    def answers(self, eos_id: int) -> Bool[np.ndarray, "B L"]:
        """Returns the targets up to and including the first EOS, without the EOS padding."""
        return self.targets & (np.cumsum(self.targets & (self.tokens == eos_id), axis=1) <= 1)

    def query(self, shown: Int[ArrayLike, "B L"]) -> Query:
        """Returns a denoiser query for `shown`, with this batch's padding and document ids."""
        query = Query.of(jnp.asarray(shown), jnp.asarray(self.present))
        return (
            query
            if self.documents is None
            else query._replace(documents=jnp.asarray(self.documents))
        )

    def rows(self, index: Any) -> "Batch":
        return jax.tree.map(lambda x: x[index], self)


@runtime_checkable
class Rows(Protocol):
    """A random-access collection of rows of equal length."""

    @property
    def size(self) -> int: ...

    def batch(self, rows: Int[np.ndarray, " B"]) -> Batch: ...


class Examples(NamedTuple):
    """An in-memory implementation of `Rows`."""

    tokens: Integer[np.ndarray, "N L"]  # -1 marks padding.
    prompt_lengths: Int[np.ndarray, " N"]
    # For puzzles: the cells to predict. The other cells are clues.
    blanks: Bool[np.ndarray, "N L"] | None = None

    @classmethod
    def of(cls, tokens: Integer[np.ndarray, "N L"], prompt_length: int = 0) -> "Examples":
        return cls(tokens, np.broadcast_to(prompt_length, len(tokens)))

    @property
    def size(self) -> int:
        return len(self.tokens)

    def batch(self, rows: Any = slice(None)) -> Batch:
        batch = Batch.of(self.tokens[rows], self.prompt_lengths[rows])
        return batch if self.blanks is None else batch._replace(targets=self.blanks[rows])
