"""Encodes text with a Hugging Face tokenizer, with the ids that the whole text gets at once.

Tokenizing pieces one by one gives other ids, since SentencePiece adds a space before each piece.
"""

import functools
import itertools
import re
import secrets
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import tokenizers
from jaxtyping import Bool, Integer

from mdlm.core.errors import InputError

Ids = Integer[np.ndarray, " _"]
Flags = Bool[np.ndarray, " _"]

# Places that no token spans: before a word's space, after a line, and before CJK punctuation.
TOKEN_BOUNDARY = re.compile(r"(?<=\w)(?= \w|[\u3002\uff0c])|(?<=\S\n)(?=\w)")
_AT_ONCE = 2**16  # A longer text is encoded in parts, as the library needs 200 bytes a character.
# Marks stand for special tokens. No text can spell one, since they are random. There is one for
# each way that a token can absorb the white space on its left and right.
_MARKS = {
    (left, right): tokenizers.AddedToken(
        f"\ufdd0{secrets.token_hex(8)}\ufdd0", lstrip=left, rstrip=right, normalized=False
    )
    for left, right in itertools.product((False, True), repeat=2)
}


class SubwordEncoder:
    """Encodes with `inner`. `no_text` is true for the ids that text must not give, as [UNK]'s."""

    def __init__(self, inner: tokenizers.Tokenizer, no_text: Flags) -> None:
        self._inner, self._no_text = inner, no_text
        self._added = inner.get_added_tokens_decoder()

    def encode(self, text: str, lossy: bool, continues: bool) -> Ids:
        return self._encode(self._inner, self._no_text, text, lossy, continues)

    def encode_around(self, texts: Sequence[str], specials: Sequence[int], lossy: bool) -> Ids:
        """Encodes texts as one, with a special token between each pair of neighbours."""
        marked, own_ids, no_text = self._marked
        tokens = map(self._added.get, specials)
        marks = [_MARKS[(x.lstrip, x.rstrip) if x else (False, False)].content for x in tokens]
        text = "".join(itertools.chain(*zip(texts, [*marks, ""], strict=True)))
        ids = own_ids[self._encode(marked, no_text, text, lossy, continues=False)]
        ids[ids < 0] = specials
        return ids

    @functools.cached_property
    def _marked(self) -> tuple[tokenizers.Tokenizer, Ids, Flags]:
        """A tokenizer with marks for special tokens, our id for each of its own, and `no_text`."""
        inner, size = self._inner, len(self._no_text)
        marked = tokenizers.Tokenizer(inner.model)
        marked.normalizer, marked.pre_tokenizer = inner.normalizer, inner.pre_tokenizer
        added = [(i, token) for i, token in self._added.items() if not token.special]
        added += [(-1, mark) for mark in _MARKS.values()]
        marked.add_tokens([token for _, token in added])
        own_ids = np.arange(size + len(added)).clip(max=size - 1)
        for own_id, token in added:
            own_ids[marked.token_to_id(token.content)] = own_id
        return marked, own_ids, self._no_text[own_ids] & (own_ids >= 0)

    def _encode(
        self, inner: tokenizers.Tokenizer, no_text: Flags, text: str, lossy: bool, continues: bool
    ) -> Ids:
        parts = [np.zeros(0, np.int32)]
        for index, part in enumerate(_parts(text)):
            lead, skipped = self._lead(part) if continues or index else ("", 0)
            encoding = inner.encode(lead + part, add_special_tokens=False)
            ids = np.array(encoding.ids, np.int32)
            if not lossy:
                _check_known(lead + part, encoding, no_text[ids])
            parts.append(ids[skipped:])
        return np.concatenate(parts)

    def _lead(self, text: str) -> tuple[str, int]:
        """Returns a character to put before `text`, if the tokenizer would add a space there.

        It takes that space and does not merge with `text`, so that its tokens can be dropped.
        Their number is returned too.
        """
        for lead in "0.":
            alone, both = (
                self._inner.encode(x, add_special_tokens=False) for x in (lead, lead + text[:64])
            )
            if "".join(alone.tokens)[:1] in ("▁", "Ġ") and both.ids[: len(alone)] == alone.ids:
                return lead, len(alone)
        return "", 0


def _parts(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        found = TOKEN_BOUNDARY.search(text, start + _AT_ONCE)
        stop = found.start() if found else len(text)
        yield text[start:stop]
        start = stop


def _check_known(text: str, encoding: tokenizers.Encoding, no_text: Flags) -> None:
    """Refuses text that became a special token such as [UNK], or that no token covers."""
    starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
    for index in np.flatnonzero(no_text):
        raise unknown(text[starts[index] : ends[index]])
    opened, closed = (np.bincount(x, minlength=len(text) + 1) for x in (starts, ends))
    for index in np.flatnonzero(np.cumsum(opened - closed)[:-1] == 0):
        if not text[index].isspace() and not unicodedata.combining(text[index]):
            raise unknown(text[:index].rpartition(" ")[2][-20:] + text[index:].split()[0])


def unknown(text: str) -> InputError:
    return InputError(f"{text[:60]!r} is not in the vocabulary; remove it, or train on bytes")
