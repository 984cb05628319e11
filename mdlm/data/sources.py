"""What a config's `data` section describes: a tokenizer, training rows and held-out rows."""

import hashlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Integer, Shaped
from ml_collections import ConfigDict

from mdlm.data import sudoku
from mdlm.data.files import read_text
from mdlm.data.tokenizers import CharTokenizer, Ids, Tokenizer, make_tokenizer
from mdlm.errors import InputError


class Batch(NamedTuple):
    """Clean rows, on the host or on devices."""

    tokens: Int[np.ndarray, "B L"]
    present: Bool[np.ndarray, "B L"]  # False at padding.
    targets: Bool[np.ndarray, "B L"]  # What may be masked and scored: no prompt, no padding.

    @classmethod
    def of(cls, tokens: Integer[np.ndarray, "B L"], prompt_length: int = 0) -> "Batch":
        """Rows in which -1 marks padding."""
        present = tokens >= 0
        targets = present & (np.arange(tokens.shape[1]) >= prompt_length)
        return cls(np.where(present, tokens, 0).astype(np.int32), present, targets)


class Source(NamedTuple):
    tokenizer: Tokenizer
    train: Integer[np.ndarray, "N L"]
    validation: Int[np.ndarray, "M L"]  # -1 marks padding.
    fingerprint: str


def fingerprint(data: str | Shaped[np.ndarray, "..."]) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data.tobytes()).hexdigest()


def cut_into_rows(ids: Ids, length: int) -> Int[np.ndarray, "N L"]:
    """Every token once. The last row is padded with -1."""
    padded = np.pad(ids.astype(np.int32), (0, -len(ids) % length), constant_values=-1)
    return padded.reshape(-1, length)


def split_text(text: str, held_out: float) -> tuple[str, str]:
    cut = len(text) - round(len(text) * held_out)
    return text[:cut], text[cut:]


def encode_file(tokenizer: Tokenizer, text: str, path: str) -> Ids:
    try:
        return tokenizer.encode(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def load_source(config: ConfigDict, tokenizer: Tokenizer | None = None) -> Source:
    """A resumed run passes the `tokenizer` that it stored."""
    data = config.data
    if data.kind == "sudoku":
        train = sudoku.random_grids(data.grids, data.length, "train", config.seed)
        rows = config.train.validation_rows
        validation = sudoku.random_grids(rows, data.length, "validation", config.seed)
        tokenizer = CharTokenizer(sudoku.digits(data.length))
        return Source(tokenizer, train, validation, fingerprint(train))

    text = read_text(data.path)
    tokenizer = tokenizer or make_tokenizer(data.tokenizer, text)
    ids, held_out = (encode_file(tokenizer, t, data.path) for t in split_text(text, data.held_out))
    if len(ids) < data.length:
        raise InputError(
            f"{data.path} has {len(ids)} tokens to train on, less than one row of {data.length}; "
            "use a longer file, or lower --config.data.length"
        )
    windows = np.lib.stride_tricks.sliding_window_view(ids, data.length)
    validation = cut_into_rows(held_out, data.length)
    stride = max(len(validation) // config.train.validation_rows, 1)
    validation = validation[::stride][: config.train.validation_rows]
    return Source(tokenizer, windows, validation, fingerprint(text))
