"""Byte, character and Hugging Face tokenizers. Text is always literal: it gives no special id."""

import abc
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Integer

from mdlm.data.files import read_text
from mdlm.errors import InputError, describe

Ids = Integer[np.ndarray, " _"]


class Tokenizer(abc.ABC):
    """Ids below `text_size` are the tokenizer's own. EOS and the mask follow them."""

    def __init__(self, text_size: int, unused: Sequence[int] = ()) -> None:
        self.eos_id, self.mask_id, self.size = text_size, text_size + 1, text_size + 2
        self.unused = tuple(unused)  # Ids that no text encodes to, and no sampler may write.

    @abc.abstractmethod
    def encode(self, text: str) -> Ids: ...

    @abc.abstractmethod
    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add when they follow the tokens `after`."""

    @abc.abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    def piece(self, token: int) -> bytes:
        """The bytes that one of the tokenizer's own ids adds to a text."""
        return self.decode([token], after=[token]).encode()


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        super().__init__(256)

    def encode(self, text: str) -> Ids:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        return bytes(ids).decode(errors="replace")

    def to_json(self) -> dict[str, Any]:
        return {"kind": "bytes"}

    def piece(self, token: int) -> bytes:
        return bytes([token])


class CharTokenizer(Tokenizer):
    def __init__(self, alphabet: str) -> None:
        super().__init__(len(alphabet))
        self.alphabet = alphabet
        self._ids = {char: token for token, char in enumerate(alphabet)}

    def encode(self, text: str) -> Ids:
        try:
            return np.fromiter(map(self._ids.__getitem__, text), np.int32, len(text))
        except KeyError as error:
            raise _unknown(error.args[0]) from None

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        return "".join(self.alphabet[token] for token in ids)

    def to_json(self) -> dict[str, Any]:
        return {"kind": "chars", "alphabet": self.alphabet}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, definition: str) -> None:
        self._inner = inner = tokenizers.Tokenizer.from_str(definition)
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        ids = set(inner.get_vocab().values())
        special = {i for i, token in inner.get_added_tokens_decoder().items() if token.special}
        super().__init__(max(ids) + 1, sorted(special | set(range(max(ids))) - ids))

    def encode(self, text: str) -> Ids:
        encoding = self._inner.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        # What a tokenizer does not know becomes a special token such as [UNK], or is dropped.
        covered = np.zeros(len(text), bool)
        for (start, end), special in zip(encoding.offsets, np.isin(ids, self.unused), strict=True):
            if special:
                raise _unknown(text[start:end])
            covered[start:end] = True
        for index in np.flatnonzero(~covered):
            if not text[index].isspace() and not unicodedata.combining(text[index]):
                raise _unknown(text[:index].rpartition(" ")[2][-20:] + text[index:].split()[0])
        return ids

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        # A decoder may drop the space before a text's first word, so decode in context.
        return self._inner.decode([*after, *ids])[len(self._inner.decode(list(after))) :]

    def to_json(self) -> dict[str, Any]:
        return {"kind": "huggingface", "definition": json.loads(self._inner.to_str())}


def _unknown(text: str) -> InputError:
    return InputError(f"{text!r} is not in the vocabulary; remove it, or train on bytes")


def make_tokenizer(name: str, text: str) -> Tokenizer:
    """The tokenizer that `data.tokenizer` names. `chars` takes its alphabet from `text`."""
    if name == "bytes":
        return ByteTokenizer()
    if name == "chars":
        return CharTokenizer("".join(sorted(set(text))))
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    try:
        if name.startswith("hf:"):
            import huggingface_hub  # Slow to import, and seldom needed.

            repository, _, revision = name.removeprefix("hf:").partition("@")
            path = Path(
                huggingface_hub.hf_hub_download(
                    repository, "tokenizer.json", revision=revision or None
                )
            )
        return HuggingFaceTokenizer(read_text(path))
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        cause = describe(error) if name.startswith("hf:") or path.exists() else "no such file"
        raise InputError(
            f"cannot load data.tokenizer={name!r} ({cause}); "
            "use bytes, chars, hf:NAME or the path of a tokenizer.json"
        ) from error


def tokenizer_from_json(stored: dict[str, Any]) -> Tokenizer:
    if stored["kind"] == "huggingface":
        return HuggingFaceTokenizer(json.dumps(stored["definition"]))
    return CharTokenizer(stored["alphabet"]) if stored["kind"] == "chars" else ByteTokenizer()
