"""The `Task` base class, with defaults for tasks that generate prompt-response pairs."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Shaped
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.core.plugins import users_code
from mdlm.data.files import Reading, Record, stream_records
from mdlm.data.pairs import encode_pair, pair_examples, too_long
from mdlm.data.rows import Batch, Examples, Rows
from mdlm.data.tokenizers import CharTokenizer, Tokenizer

# Maps a generated text and its example's fields to a score, or to None if it cannot be parsed.
Scorer = Callable[[str, dict[str, Any]], Any]


class Source(NamedTuple):
    """The data of a training run."""

    tokenizer: Tokenizer
    train: Rows
    validation: Batch
    fingerprint: str
    example: Callable[[int], Record]  # Returns a training row's prompt and fields.
    held_out: Sequence[Record]  # The validation prompts.
    paired: bool = False  # Each row is a prompt and a response, padded with EOS.


class Request(NamedTuple):
    """The examples that an evaluation asks for. The last three fields are for `fills_blanks`."""

    size: int
    split: str
    seed: int
    blanks: int | None = None
    revise: bool = False  # Whether the prompts are drafts with errors to correct.
    wrong: tuple[int, int] | None = None  # The minimum and maximum number of errors in a draft.


class EvaluationRows(NamedTuple):
    """Test examples whose likelihood is measured."""

    rows: Examples
    text_bytes: int
    paired: bool


@dataclasses.dataclass(frozen=True)
class Task:
    """Base class for tasks, which supply the data for training and evaluation.

    A task that generates prompts and responses only needs to define `alphabet` and `pairs`. It can
    then be trained on, validated and scored by exact match. Other tasks override more methods.
    """

    config: ConfigDict

    alphabet: ClassVar[str] = ""  # Every character that the prompts and responses can contain.
    scorers: ClassVar[Mapping[str, Scorer]] = {}  # The task's scorers. The first is the default.
    reads_files: ClassVar[bool] = False  # Whether its data come from `data.path`.
    fills_blanks: ClassVar[bool] = False  # Whether a prompt is a whole row with blanks in it.

    def pairs(self, count: int, split: str, seed: int) -> list[tuple[str, str]]:
        """Returns `count` (prompt, response) pairs from "train", "validation" or "test"."""
        raise NotImplementedError

    def check(self, require: Require) -> None:
        """Validates the config for this task by calling `require`."""
        prompt_length = self.config.data.prompt_length
        require(not prompt_length, "data.prompt_length", "0, since each row has its prompt")

    def source(self, tokenizer: Tokenizer | None, *, decodes: bool, rewarded: bool) -> Source:
        """Returns the training and validation data.

        Args:
          tokenizer: The run's tokenizer, which is needed if the task `reads_files`.
          decodes: Whether the objective learns from decoding, as distillation and GRPO do.
          rewarded: Whether the objective learns from a reward.
        """
        config = self.config
        train = self._records(config.data.problems, "train", config.seed)
        held_out = self._records(config.train.validation_rows, "validation", config.seed)
        rows, validation = self._rows(train), self._rows(held_out).batch()
        tokenizer, digest = CharTokenizer(self.alphabet), fingerprint(rows.tokens)
        return Source(tokenizer, rows, validation, digest, train.__getitem__, held_out, paired=True)

    def examples(self, request: Request) -> tuple[list[Record], dict[str, Any]]:
        """Returns the prompts to score, and the settings needed to reproduce them."""
        return self._records(request.size, request.split, request.seed), {"split": request.split}

    def evaluation_rows(self, count: int, seed: int) -> EvaluationRows:
        records = self._records(count, "test", seed)
        size = sum(len(record.fields["response"].encode()) for record in records)
        return EvaluationRows(self._rows(records), size, paired=True)

    @property
    def name(self) -> str:
        return self.config.data.kind

    @property
    def empty_prompt(self) -> str:
        return ""

    def read_prompts(self, path: str | Path, reading: Reading) -> Iterator[Record]:
        return stream_records(path, reading)

    def between_blanks(self, prompt: str, draft: bool) -> list[str]:
        """Splits a prompt at its one-token blanks. Only tasks that set `fills_blanks` need it."""
        raise NotImplementedError

    def _records(self, count: int, split: str, seed: int) -> list[Record]:
        with users_code(f"the task {self.name}"):
            pairs = enumerate(self.pairs(count, split, seed), 1)
            return [Record(x, {"response": text}, f"problem {i}") for i, (x, text) in pairs]

    def _rows(self, records: Sequence[Record]) -> Examples:
        config, tokenizer = self.config, CharTokenizer(self.alphabet)
        pairs = [encode_pair(record, tokenizer) for record in records]
        for record, pair in zip(records, pairs, strict=True):
            if len(pair.tokens) >= config.data.length:
                raise too_long(record, pair, config.data.length, "raise --config.data.length")
        return pair_examples(pairs, tokenizer.eos_id, config.data.length, config.model.block_size)


def fingerprint(data: str | Shaped[np.ndarray, "..."]) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data.tobytes()).hexdigest()
