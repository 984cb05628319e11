"""What a config's `data` section describes: a tokenizer, training rows and held-out rows."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Shaped
from ml_collections import ConfigDict

from mdlm.data import arithmetic, sudoku
from mdlm.data.files import Record, holds_records, read_text
from mdlm.data.pairs import pair_examples, read_pairs
from mdlm.data.rows import Batch, Examples, cut_into_rows
from mdlm.data.tokenizers import CharTokenizer, Ids, Tokenizer, make_tokenizer
from mdlm.errors import InputError
from mdlm.objectives.choose import POST_TRAINING

Data = TypeVar("Data", str, list[Record])


class Source(NamedTuple):
    tokenizer: Tokenizer
    train: Examples
    validation: Batch
    fingerprint: str
    example: Callable[[int], Record]  # A training row's prompt, with its fields.
    held_out: Sequence[Record]  # Validation's prompts.
    paired: bool = False  # Each row is a prompt, an answer, and fill.


def fingerprint(data: str | Shaped[np.ndarray, "..."]) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data.tobytes()).hexdigest()


def split_off(data: Data, held_out: float) -> tuple[Data, Data]:
    cut = len(data) - round(len(data) * held_out)
    return data[:cut], data[cut:]


def encode_file(tokenizer: Tokenizer, text: str, path: str) -> Ids:
    try:
        return tokenizer.encode(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def problem_pairs(config: ConfigDict, count: int, split: str, seed: int) -> list[Record]:
    problems = enumerate(
        arithmetic.random_problems(count, config.data.largest_term, split, seed), 1
    )
    return [Record(prompt, {"response": text}, f"problem {i}") for i, (prompt, text) in problems]


def load_source(config: ConfigDict, tokenizer: Tokenizer | None = None) -> Source:
    """A resumed run passes the `tokenizer` that it stored."""
    data = config.data
    if data.kind == "text":
        return (_pair_file if holds_records(data.path) else _text_file)(config, tokenizer)
    return {"sudoku": _grids, "arithmetic": _problems}[data.kind](config)


def _grids(config: ConfigDict) -> Source:
    data, rows, seed = config.data, config.train.validation_rows, config.seed
    train = sudoku.random_grids(data.grids, data.length, "train", seed)
    validation = sudoku.random_grids(rows, data.length, "validation", seed)
    solves = config.objective.name in POST_TRAINING
    count = data.blanks or sudoku.usual_blanks(data.length)
    blanks = sudoku.random_blanks(data.grids, data.length, count, seed + 1)
    puzzles = sudoku.random_puzzles(rows, data.length, count, "validation", 0)
    return Source(
        CharTokenizer(sudoku.digits(data.length)),
        Examples.of(train, data.prompt_length)._replace(blanks=blanks if solves else None),
        Batch.of(validation, data.prompt_length),
        fingerprint(train),
        example=lambda i: Record(sudoku.puzzle_text(train[i], blanks[i]), {}, f"puzzle {i + 1}"),
        held_out=[Record(p, {}, f"validation puzzle {i}") for i, p in enumerate(puzzles, 1)],
    )


def _problems(config: ConfigDict) -> Source:
    train = problem_pairs(config, config.data.problems, "train", config.seed)
    validation = problem_pairs(config, config.train.validation_rows, "validation", config.seed)
    source = _pairs(config, CharTokenizer(arithmetic.ALPHABET), train, validation)
    return source._replace(fingerprint=fingerprint(source.train.tokens))


def _pair_file(config: ConfigDict, tokenizer: Tokenizer | None) -> Source:
    data = config.data
    pairs = read_pairs(data.path, responses=config.objective.name != "grpo")
    text = "".join(pair.prompt + pair.fields.get("response", "") for pair in pairs)
    train, held_out = split_off(pairs, data.held_out)
    if not train:
        raise InputError(f"{data.path} leaves no pair to train on; lower --config.data.held_out")
    source = _pairs(config, tokenizer or make_tokenizer(data.tokenizer, text), train, held_out)
    return source._replace(fingerprint=fingerprint(read_text(data.path)))


def _pairs(
    config: ConfigDict, tokenizer: Tokenizer, train: list[Record], held_out: list[Record]
) -> Source:
    sizes = config.data.length, config.model.block_size
    examples, validation = (pair_examples(part, tokenizer, *sizes) for part in (train, held_out))
    rows = _spread(len(held_out), config.train.validation_rows)
    paired = all("response" in pair.fields for pair in held_out)
    validation_rows = validation.batch(rows if paired else slice(0))
    return Source(
        tokenizer, examples, validation_rows, "", train.__getitem__, held_out[rows], paired
    )


def _text_file(config: ConfigDict, tokenizer: Tokenizer | None) -> Source:
    data = config.data
    text = read_text(data.path)
    tokenizer = tokenizer or make_tokenizer(data.tokenizer, text)
    ids, held_out = (encode_file(tokenizer, t, data.path) for t in split_off(text, data.held_out))
    if len(ids) < data.length:
        raise InputError(
            f"{data.path} has {len(ids)} tokens to train on, less than one row of {data.length}; "
            "use a longer file, or lower --config.data.length"
        )
    windows = np.lib.stride_tricks.sliding_window_view(ids, data.length)
    validation = Examples.of(cut_into_rows(held_out, data.length), data.prompt_length)
    rows = _spread(len(validation.tokens), config.train.validation_rows)

    def example(row: Ids, where: str) -> Record:
        return Record(tokenizer.decode(row[row >= 0][: data.prompt_length].tolist()), {}, where)

    return Source(
        tokenizer,
        Examples.of(windows, data.prompt_length),
        validation.batch(rows),
        fingerprint(text),
        example=lambda i: example(windows[i], f"{data.path}, token {i + 1}"),
        held_out=[example(row, f"{data.path}, held out") for row in validation.tokens[rows]],
    )


def _spread(size: int, count: int) -> slice:
    """At most `count` of `size` rows, evenly apart."""
    stride = max(size // count, 1)
    return slice(0, count * stride, stride)
