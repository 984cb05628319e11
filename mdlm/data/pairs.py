"""Prompts with their responses, as rows to train on or to score."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mdlm.data.files import Record, find_field, read_records
from mdlm.data.rows import Examples
from mdlm.data.tokenizers import Tokenizer
from mdlm.errors import InputError
from mdlm.sizes import round_up


def read_pairs(path: str | Path, *, responses: bool = True) -> list[Record]:
    """Records with a `response` among their fields. Without `responses`, it may be absent."""
    records = read_records(path)
    for _, fields, where in records:
        key = find_field(fields, "response")
        if key or responses:
            fields["response"] = fields.pop(key) if key else None
            if not isinstance(fields["response"], str):
                raise InputError(f"{where}: no `response` that is a string; give each prompt one")
    return records


def pair_examples(
    pairs: Sequence[Record], tokenizer: Tokenizer, length: int, block_size: int
) -> Examples:
    """A prompt, its response, and EOS to the end of the block or, without blocks, of the row.

    That fill is what sampling shows a model, and scoring it is how the model learns length.
    """
    tokens = np.full((len(pairs), length), -1, np.int32)
    prompt_lengths = np.zeros(len(pairs), np.int32)
    for row, (prompt, fields, where) in enumerate(pairs):
        try:
            parts = [tokenizer.encode(text) for text in (prompt, fields.get("response", ""))]
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        except UnicodeEncodeError:
            raise InputError(f"{where}: the text is not valid Unicode; mend it") from None
        size = sum(map(len, parts))
        if size >= length:
            raise InputError(
                f"{where}: the prompt, the response and EOS take {size + 1} tokens, and the "
                f"model's length is {length}; shorten them, or train with a larger data.length"
            )
        tokens[row, : round_up(size + 1, block_size or length)] = tokenizer.eos_id
        tokens[row, :size], prompt_lengths[row] = np.concatenate(parts), len(parts[0])
    return Examples(tokens, prompt_lengths)
