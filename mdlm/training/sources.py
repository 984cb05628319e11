"""What a config's `data` section describes: a tokenizer, training rows and held-out rows."""

import dataclasses
import hashlib
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped
from ml_collections import ConfigDict

from mdlm.checkpoints.convert.vocabulary import named_tokenizer
from mdlm.core.errors import InputError
from mdlm.data import chat, prepare, readers
from mdlm.data.corpus import Corpus
from mdlm.data.files import Record, read_text
from mdlm.data.pairs import encode_pair, pair_examples
from mdlm.data.rows import Batch, Examples, Rows
from mdlm.data.tokenizers import ByteTokenizer, CharTokenizer, Tokenizer
from mdlm.objectives import POST_TRAINING
from mdlm.tasks import arithmetic, sudoku


class Source(NamedTuple):
    tokenizer: Tokenizer
    train: Rows
    validation: Batch
    fingerprint: str
    example: Callable[[int], Record]  # A training row's prompt, with its fields.
    held_out: Sequence[Record]  # Validation's prompts.
    paired: bool = False  # Each row is a prompt, an answer, and fill.


def fingerprint(data: str | Shaped[np.ndarray, "..."]) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data.tobytes()).hexdigest()


def load_source(config: ConfigDict, tokenizer: Tokenizer | None = None) -> Source:
    """A run passes the `tokenizer` that it has stored or inherits."""
    if config.data.kind == "text":
        return _text(config, tokenizer or make_tokenizer(config.data))
    return {"sudoku": _grids, "arithmetic": _problems}[config.data.kind](config)


def make_tokenizer(data: ConfigDict) -> Tokenizer:
    if data.tokenizer == "chars":
        return CharTokenizer(prepare.alphabet(data.path, data))
    return ByteTokenizer() if data.tokenizer == "bytes" else named_tokenizer(data.tokenizer)


def _grids(config: ConfigDict) -> Source:
    data, rows, seed = config.data, config.train.validation_rows, config.seed
    train = sudoku.random_grids(data.grids, data.length, "train", seed)
    validation = sudoku.random_grids(rows, data.length, "validation", seed)
    count = data.blanks or sudoku.usual_blanks(data.length)
    blanks = sudoku.random_blanks(data.grids, data.length, count, seed + 1)
    puzzles = sudoku.random_puzzles(rows, data.length, count, "validation", 0)
    solves = config.objective.name in POST_TRAINING
    return Source(
        CharTokenizer(sudoku.digits(data.length)),
        Examples.of(train, data.prompt_length)._replace(blanks=blanks if solves else None),
        Batch.of(validation, data.prompt_length),
        fingerprint(train),
        example=lambda i: Record(sudoku.puzzle_text(train[i], blanks[i]), {}, f"puzzle {i + 1}"),
        held_out=[Record(p, {}, f"validation puzzle {i}") for i, p in enumerate(puzzles, 1)],
    )


def problem_pairs(config: ConfigDict, count: int, split: str, seed: int) -> list[Record]:
    problems = enumerate(
        arithmetic.random_problems(count, config.data.largest_term, split, seed), 1
    )
    return [Record(prompt, {"response": text}, f"problem {i}") for i, (prompt, text) in problems]


def problem_rows(problems: Sequence[Record], config: ConfigDict) -> Examples:
    tokenizer = CharTokenizer(arithmetic.ALPHABET)
    pairs = [encode_pair(problem, tokenizer) for problem in problems]
    return pair_examples(pairs, tokenizer.eos_id, config.data.length, config.model.block_size)


def _problems(config: ConfigDict) -> Source:
    train = problem_pairs(config, config.data.problems, "train", config.seed)
    held_out = problem_pairs(config, config.train.validation_rows, "validation", config.seed)
    rows, validation = problem_rows(train, config), problem_rows(held_out, config).batch()
    tokenizer, digest = CharTokenizer(arithmetic.ALPHABET), fingerprint(rows.tokens)
    return Source(tokenizer, rows, validation, digest, train.__getitem__, held_out, paired=True)


def split_corpus(config: ConfigDict, tokenizer: Tokenizer) -> tuple[Corpus, Corpus]:
    """What is trained on, and what is held out."""
    data = config.data
    corpus = Corpus.open(data.path, config, tokenizer)
    if not data.validation_path:
        return corpus.split(data.held_out)
    return corpus, Corpus.open(data.validation_path, config, tokenizer)


def _text(config: ConfigDict, tokenizer: Tokenizer) -> Source:
    data = config.data
    if data.chat_template:
        tokenizer = chat.with_template(tokenizer, read_text(data.chat_template))
    elif not tokenizer.chat_template and not readers.is_plain(data.path):
        tokenizer.chat_template = chat.PLAIN * prepare.has_chats(data.path, data)
    if data.chat_template_kwargs:
        tokenizer = chat.with_template(tokenizer, arguments=data.chat_template_kwargs)
    train, held_out = split_corpus(config, tokenizer)
    if train.paired and data.prompt_length:
        raise InputError("each row has its own prompt; set --config.data.prompt_length to 0")
    if train.paired and data.packing == "mdlm":
        raise InputError("pairs are not packed; set --config.data.packing=documents")
    if config.objective.name == "grpo" and not (train.paired or data.prompt_length):
        note = f"{data.path} has no `prompt` field, so every rollout starts from an empty prompt"
        print(note, file=sys.stderr)
    train = dataclasses.replace(train, sliding=train.about.kind == "text")
    if train.size < 1:
        raise InputError(
            f"{data.path} leaves no pair to train on; lower --config.data.held_out"
            if train.paired
            else f"{data.path} has {len(train.span)} tokens to train on, less than one row of "
            f"{data.length}; use a longer file, or lower --config.data.length"
        )
    count = config.train.validation_rows
    rows = np.arange(min(count, held_out.size)) * max(held_out.size // count, 1)
    validation = held_out.batch(rows[:0] if held_out.about.unanswered else rows)
    prompts = list(map(held_out.example, rows.tolist()))
    return Source(
        tokenizer, train, validation, train.about.sha256, train.example, prompts, held_out.paired
    )
