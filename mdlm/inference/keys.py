"""Derives each row's random key from the seed, its prompt, and that prompt's repeat count."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterable, Iterator

from mdlm.inference.prompts import Template


def row_keys(templates: Iterable[Template], seeds: Iterable[int]) -> Iterator[bytes]:
    """Yields an eight-byte key per template. The prompt counts spill to a temporary file."""
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE seen (prompt BLOB PRIMARY KEY, repeats INT) WITHOUT ROWID")
        for template, seed in zip(templates, seeds, strict=False):
            prompt = _digest((int(seed), template.tokens), 16)
            found = seen.execute("SELECT repeats FROM seen WHERE prompt = ?", [prompt]).fetchone()
            (repeats,) = found or [0]
            seen.execute("REPLACE INTO seen VALUES (?, ?)", [prompt, repeats + 1])
            yield _digest((int(seed), repeats, template.tokens), 8)


def _digest(value: object, size: int) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=size).digest()
