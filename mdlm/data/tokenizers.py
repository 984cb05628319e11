"""Byte, character and Hugging Face tokenizers. Text is never parsed for special tokens."""

import abc
import dataclasses
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers

from mdlm.core.arguments import IDS, TEXT, checks
from mdlm.core.errors import InputError
from mdlm.data.subwords import Ids, SubwordEncoder, unknown

# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
# A tokenizer's chat settings, which are stored only where they differ from these.
_CHAT_DEFAULTS = {"chat_template": "", "chat_template_kwargs": {}, "prefix_chats": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roles:
    """The vocabulary size and the ids of a model's special tokens."""

    size: int
    eos_id: int
    mask_id: int
    other_stops: tuple[int, ...] = ()  # Stop tokens other than EOS, such as the end of a turn.
    prefix: tuple[int, ...] = ()  # Begins every row, as BOS or [CLS] does.
    suffix: tuple[int, ...] = ()  # Ends a whole text, as [SEP] does.
    bos_id: int | None = None  # Used in place of an empty prompt.

    @property
    def frame(self) -> tuple[int, ...]:
        """The special tokens that surround every text: the prefix and the suffix."""
        return self.prefix + self.suffix

    @property
    def opening(self) -> int:
        """The token that begins each row with MDLM's packing: BOS, or else EOS."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @classmethod
    def after(cls, text_size: int) -> "Roles":
        """Returns the roles for a new model, whose EOS and mask ids follow the text ids."""
        return cls(size=text_size + 2, eos_id=text_size, mask_id=text_size + 1)


class Tokenizer(abc.ABC):
    spaces_lead = False  # Whether a word's token includes the space before it.

    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self.size, self.eos_id, self.mask_id = roles.size, roles.eos_id, roles.mask_id
        self.unused: tuple[int, ...] = ()  # Ids that are never encoded from text or sampled.
        # Special token ids by their text in a chat template.
        self.specials = {"<|mdlm_eos|>": self.eos_id}
        self.chat_template = ""
        self.chat_template_kwargs: dict[str, Any] = {}  # Variables of the template.
        # Whether a chat begins with `roles.prefix` even if its template does not write it.
        self.prefix_chats = True

    @property
    def stops(self) -> tuple[int, ...]:
        return self.eos_id, *self.roles.other_stops

    @checks(text=TEXT)
    def encode(self, text: str, lossy: bool = False) -> list[int]:
        """Returns the token ids. Text that would be dropped or [UNK] is an error unless `lossy`."""
        return self.encode_array(text, lossy).tolist()

    def encode_continuation(self, text: str, lossy: bool = False) -> list[int]:
        """Encodes text that follows other text, so without the space that SentencePiece adds."""
        return self.encode_array(text, lossy, continues=True).tolist()

    def encode_around(
        self, texts: Sequence[str], specials: Sequence[int], lossy: bool
    ) -> list[int]:
        """Encodes texts as one, with a special token between each pair of neighbours."""
        ids = self.encode(texts[0], lossy)
        for special, text in zip(specials, texts[1:], strict=True):
            ids += [special, *self.encode(text, lossy)]
        return ids

    def decode(self, ids: Iterable[Any], after: Sequence[int] = ()) -> str:
        """Returns the text that `ids` add when they follow the tokens `after`."""
        return self._decode(self.checked_ids("ids", ids), after)

    def checked_ids(self, name: str, ids: Any) -> list[int]:
        """Returns the argument `name` as a list, or raises `InputError` if it has no valid ids."""
        IDS.check(name, ids)
        ids = np.asarray(ids, int).tolist()
        if bad := [token for token in ids if not 0 <= token < self.size]:
            raise InputError(f"{name} has the id {bad[0]}; use ids from 0 to {self.size - 1}")
        return ids

    @abc.abstractmethod
    def encode_array(self, text: str, lossy: bool = False, continues: bool = False) -> Ids: ...

    @abc.abstractmethod
    def _decode(self, ids: Sequence[int], after: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def _stored(self) -> dict[str, Any]: ...

    def to_json(self) -> dict[str, Any]:
        chat = {name: getattr(self, name) for name in _CHAT_DEFAULTS}
        return self._stored() | {k: v for k, v in chat.items() if v != _CHAT_DEFAULTS[k]}

    def has_the_ids_of(self, other: "Tokenizer") -> bool:
        """Returns whether both tokenizers use the same ids, ignoring chat templates and stops."""
        ours, theirs = (
            x._stored() | {"roles": (x.size, x.eos_id, x.mask_id)} for x in (self, other)
        )
        return ours == theirs

    def piece(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text."""
        return self._decode([token], [token]).encode()

    def encode_prompt(self, text: str, lossy: bool = False) -> list[int]:
        """Encodes a prompt after the model's prefix tokens. An empty result becomes BOS, if any."""
        ids = [*self.roles.prefix, *self.encode(text, lossy)]
        return ids if ids or self.roles.bos_id is None else [self.roles.bos_id]


class ByteTokenizer(Tokenizer):
    def __init__(self) -> None:
        super().__init__(Roles.after(256))

    def encode_array(self, text: str, lossy: bool = False, continues: bool = False) -> Ids:
        return np.frombuffer(_valid(text), np.uint8)

    def _decode(self, ids: Sequence[int], after: Sequence[int]) -> str:
        return b"".join(map(self.piece, ids)).decode(errors="replace")

    def _stored(self) -> dict[str, Any]:
        return {"kind": "bytes"}

    def piece(self, token: int) -> bytes:
        return bytes([token]) if token < self.eos_id else b""


class CharTokenizer(Tokenizer):
    def __init__(self, alphabet: str) -> None:
        super().__init__(Roles.after(len(alphabet)))
        self.alphabet = alphabet
        self._ids = {char: token for token, char in enumerate(alphabet)}

    def encode_array(self, text: str, lossy: bool = False, continues: bool = False) -> Ids:
        try:
            return np.fromiter(map(self._ids.__getitem__, text), np.int32, len(text))
        except KeyError as error:
            raise unknown(error.args[0]) from None

    def _decode(self, ids: Sequence[int], after: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in ids if token < self.eos_id)

    def _stored(self) -> dict[str, Any]:
        return {"kind": "chars", "alphabet": self.alphabet}


class HuggingFaceTokenizer(Tokenizer):
    """Wraps a `tokenizers.Tokenizer`. Pass `roles` to use a pretrained model's special ids."""

    spaces_lead = True

    def __init__(self, inner: tokenizers.Tokenizer, roles: Roles | None = None) -> None:
        self.inner = inner
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True
        ids = set(inner.get_vocab().values())
        super().__init__(roles or Roles.after(max(ids) + 1))
        added = inner.get_added_tokens_decoder().items()
        named = {token.content: i for i, token in added if token.special}
        self.specials = named if self.eos_id in named.values() else named | self.specials
        text_ids = ids - {*named.values(), self.mask_id}  # DiffuLLaMA's mask is an ordinary token.
        self._no_text = np.isin(np.arange(self.size), [*text_ids], invert=True)
        self._encoder = SubwordEncoder(inner, self._no_text)
        self.unused = tuple(
            sorted({*np.flatnonzero(self._no_text).tolist()} - {*self.stops, self.mask_id})
        )

    def encode_array(self, text: str, lossy: bool = False, continues: bool = False) -> Ids:
        _valid(text)
        return self._encoder.encode(text, lossy, continues)

    def encode_around(
        self, texts: Sequence[str], specials: Sequence[int], lossy: bool
    ) -> list[int]:
        _valid("".join(texts))
        return self._encoder.encode_around(texts, specials, lossy).tolist()

    def _decode(self, ids: Sequence[int], after: Sequence[int]) -> str:
        # A decoder may drop the space before a text's first word, so decode in context.
        return self.inner.decode([*after, *ids])[len(self.inner.decode(list(after))) :]

    def piece(self, token: int) -> bytes:
        """Returns the token's exact bytes, even if they are only part of a character."""
        name = "" if self._no_text[token] else str(self.inner.id_to_token(token))
        if isinstance(self.inner.decoder, tokenizers.decoders.ByteLevel):
            return (
                bytes(map(_BYTES.__getitem__, name)) if {*name} <= _BYTES.keys() else name.encode()
            )
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes([int(name[1:-1], 16)])
        return super().piece(token)

    def _stored(self) -> dict[str, Any]:
        roles = json.loads(json.dumps(dataclasses.asdict(self.roles)))
        return {
            "kind": "huggingface",
            "definition": json.loads(self.inner.to_str()),
            "roles": roles,
        }


def _valid(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError("the text is not valid Unicode; write it as UTF-8") from None


def tokenizer_from_json(stored: dict[str, Any]) -> Tokenizer:
    tokenizer: Tokenizer
    if stored["kind"] == "huggingface":
        roles = {k: tuple(v) if isinstance(v, list) else v for k, v in stored["roles"].items()}
        inner = tokenizers.Tokenizer.from_str(json.dumps(stored["definition"]))
        tokenizer = HuggingFaceTokenizer(inner, Roles(**roles))  # type: ignore[arg-type]
    else:
        tokenizer = (
            CharTokenizer(stored["alphabet"]) if stored["kind"] == "chars" else ByteTokenizer()
        )
    for name in _CHAT_DEFAULTS.keys() & stored.keys():
        setattr(tokenizer, name, stored[name])
    return tokenizer
