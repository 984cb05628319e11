"""Random access to tokenized data as fixed-length rows."""

import dataclasses
import json
import math
from pathlib import Path

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from mdlm.core.errors import InputError
from mdlm.data import prepare
from mdlm.data.files import Record
from mdlm.data.pairs import EXTRAS, Pair, pair_examples
from mdlm.data.rows import Batch
from mdlm.data.shards import Shards
from mdlm.data.tokenizers import Ids, Tokenizer


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A range (`span`) of the tokens or pairs in a prepared folder. Each appears in one row."""

    name: str
    folder: Path
    about: prepare.About
    config: ConfigDict
    tokenizer: Tokenizer
    span: range
    # If set, rows of a single text overlap instead: one starts at each token.
    sliding: bool = False

    @classmethod
    def open(
        cls, spec: str, config: ConfigDict, tokenizer: Tokenizer, rewarded: bool = False
    ) -> "Corpus":
        """Prepares and opens data. If `rewarded`, responses are optional and chats stay whole."""
        folder, about = prepare.prepare(spec, config.data, tokenizer, rewarded)
        if about.unanswered and not rewarded:
            raise InputError(
                f"{about.unanswered}: no `response` that is a string; give each prompt one"
            )
        return cls(spec, folder, about, config, tokenizer, range(about.pairs or about.tokens))

    def split(self, held_out: float) -> tuple["Corpus", "Corpus"]:
        cut = len(self.span) - round(len(self.span) * held_out)
        first, last = (
            dataclasses.replace(self, span=x) for x in (self.span[:cut], self.span[cut:])
        )
        return first, last

    @property
    def paired(self) -> bool:
        return self.about.kind == "pairs"

    @property
    def size(self) -> int:
        if self.paired:
            return len(self.span)
        return (
            len(self.span) - self._body + 1
            if self.sliding
            else math.ceil(len(self.span) / self._body)
        )

    def batch(self, rows: Int[np.ndarray, " B"]) -> Batch:
        data, eos_id = self.config.data, self.tokenizer.eos_id
        if self.paired:
            pairs = [
                Pair(self._tokens(start, stop).tolist(), prompt - start)
                for start, prompt, stop, _ in map(self._entry, rows.tolist())
            ]
            return pair_examples(pairs, eos_id, data.length, self.config.model.block_size).batch()
        (before, after), tokens = self._frame, np.full((len(rows), data.length), -1, np.int32)
        for row, number in zip(tokens, rows.tolist(), strict=True):
            ids = [*before, *self._row(number).tolist(), *after]
            row[: len(ids)] = ids
        if self.about.kind == "text":
            batch = Batch.of(tokens, max(data.prompt_length, len(before)))
            return batch._replace(targets=batch.targets & ~np.isin(tokens, after))
        batch, ends = Batch.of(tokens, data.prompt_length), tokens == eos_id
        separated = data.packing == "documents"
        return batch._replace(documents=np.cumsum(ends, 1, np.int32) - ends) if separated else batch

    def example(self, row: int) -> Record:
        """Returns the row's prompt and fields."""
        if not self.paired:
            prompt = self._row(row)[: max(self.config.data.prompt_length - len(self._frame[0]), 0)]
            return Record(self.tokenizer.decode(prompt.tolist()), {}, f"{self.name}, row {row + 1}")
        with (self.folder / prepare.RECORDS).open("rb") as file:
            file.seek(self._entry(row)[3])
            return Record(*json.loads(file.readline()))

    def text(self, part: slice = slice(None)) -> str:
        """Returns the decoded text of a slice of the corpus's tokens."""
        return self.tokenizer.decode(
            self._tokens(self.span[part].start, self.span[part].stop).tolist()
        )

    def text_bytes(self) -> int:
        """Returns the size in UTF-8 bytes of all the rows' targets."""
        if self.paired:
            return sum(len(self._response(row).encode()) for row in range(self.size))
        if len(self.span) == self.about.tokens:
            return self.about.text_bytes
        parts = (slice(start, start + 2**20) for start in range(0, len(self.span), 2**20))
        return sum(len(self.text(part).encode()) for part in parts)

    def _response(self, row: int) -> str:
        if EXTRAS not in (fields := self.example(row).fields):
            return fields.get("response", "")
        return self.tokenizer.decode(self._tokens(*self._entry(row)[1:3]).tolist())

    @property
    def _frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The special tokens that go before and after the text of each row."""
        roles = self.tokenizer.roles
        if self.config.data.packing == "mdlm":
            return (roles.opening,), (roles.eos_id,)
        return (roles.prefix, roles.suffix) if self.about.kind == "text" else ((), ())

    @property
    def _body(self) -> int:
        return max(self.config.data.length - sum(map(len, self._frame)), 1)

    def _row(self, number: int) -> Ids:
        part = self.span[number * (1 if self.sliding else self._body) :][: self._body]
        return self._tokens(part.start, part.stop)

    def _tokens(self, start: int, stop: int) -> Ids:
        return Shards(self.folder, self.tokenizer.size).read(start, stop)

    def _entry(self, row: int) -> list[int]:
        return np.fromfile(
            self.folder / prepare.INDEX, np.int64, 4, offset=32 * self.span[row]
        ).tolist()
