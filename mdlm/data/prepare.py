"""Tokenizes data in one streaming pass, and stores the result in a cache folder."""

import functools
import hashlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from ml_collections import ConfigDict

from mdlm.core.errors import InputError, located
from mdlm.core.paths import cache_folder
from mdlm.core.progress import progress, say, say_once
from mdlm.data import layouts, pairs, readers
from mdlm.data.files import Fields, Reading
from mdlm.data.shards import Shards
from mdlm.data.tokenizers import Ids, Tokenizer
from mdlm.data.turns import system_prompt

_LAYOUT = 2  # The format version. It is part of the cache key, so raising it rebuilds the cache.
ABOUT, INDEX, RECORDS = "about.json", "index.bin", "records.jsonl"
_SIZES = "sizes.json"


class Piece(NamedTuple):
    text: str
    where: str
    first: bool = True  # Whether this piece starts its document.
    last: bool = True


class About(NamedTuple):
    """The metadata of a prepared folder.

    `kind` is `text` (one file), `documents` (each ends in EOS) or `pairs` (prompts and responses,
    stored with an index and their records).
    """

    kind: str
    tokens: int
    text_bytes: int
    sha256: str
    pairs: int = 0
    skipped: int = 0
    unanswered: str = ""  # The location of the first prompt that has no response.


def _records(spec: str, data: ConfigDict, rewarded: bool = False) -> Iterator[Fields]:
    """Yields the records. A JSON string is a document, or a prompt if the run is `rewarded`."""
    field = data.field.lower()
    reading = Reading(data.encoding, data.columns, bare="prompt" if rewarded else field)
    return readers.records(spec, reading, field)


def kind_of(spec: str, data: ConfigDict, rewarded: bool = False) -> str:
    if readers.is_plain(spec):
        return "text" if Path(spec).is_file() or not readers.files_of(spec)[1:] else "documents"
    field = data.field.lower()
    for _, fields in _records(spec, data, rewarded):
        if "messages" in fields or "response" in fields or field not in fields:
            return "pairs"
        if layouts.response_of(fields) is not None or "conversations" in fields:
            say_once(
                f"{spec}: reading `{field}` as documents. To train on the prompts and responses "
                f"beside it, add --config.data.columns={field}="
            )
        return "documents"
    raise InputError(f"{spec} has no examples; name data that has")


def has_chats(spec: str, data: ConfigDict) -> bool:
    if data.chat or kind_of(spec, data) != "pairs":
        return data.chat
    first = itertools.islice(_examples(spec, data), 1)
    return any("messages" in record.fields for record in first)


def alphabet(spec: str, data: ConfigDict) -> str:
    found: set[str] = set()
    if kind_of(spec, data) == "pairs":
        for record in itertools.chain(*(_examples(spec, data, whole) for whole in (False, True))):
            turns = (
                # This matches the template `chat.PLAIN`.
                f"{message['role'].capitalize()}: {message['content']}\nAssistant"
                for message in record.fields.get("messages", ())
            )
            found.update(record.prompt, record.fields.get("response", ""), *turns)
            if system := system_prompt(record.fields):
                found.update(f"System: {system}\n")
    else:
        for piece in _pieces(spec, data):
            found.update(piece.text)
    return "".join(sorted(found))


def prepare(
    spec: str, data: ConfigDict, tokenizer: Tokenizer, rewarded: bool = False
) -> tuple[Path, About]:
    """Tokenizes the data unless it is cached, and returns its folder and metadata.

    The cache is rebuilt when a file's size or modification time changes. A remote data set is
    identified by its name only.
    """
    files = readers.local_files(spec)
    stamps = [
        (str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.exists()
    ]
    fields = "field", "columns", "encoding", "lossy", "chat", "skip_long"
    settings = [data[field] for field in fields] + [data.length * (not readers.is_plain(spec))]
    key = json.dumps([_LAYOUT, spec, rewarded, stamps, settings, tokenizer.to_json()])
    cache = cache_folder()
    folder = cache / hashlib.sha256(key.encode()).hexdigest()[:24]
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=cache, suffix=".partial") as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                kind = kind_of(spec, data, rewarded)
                write = (
                    functools.partial(_write_pairs, rewarded=rewarded)
                    if kind == "pairs"
                    else _write_text
                )
                (draft / ABOUT).write_text(json.dumps(write(draft, kind, spec, data, tokenizer)))
                (draft / _SIZES).write_text(_sizes(draft))
                draft.replace(folder)
    about = About(*json.loads((folder / ABOUT).read_text()))
    if about.skipped:
        counts = f"{about.skipped:,} of {about.skipped + about.pairs:,}"
        say(f"{spec}: left out {counts} examples, as longer than {data.length} tokens")
    return folder, about


def _sizes(folder: Path) -> str:
    return json.dumps(
        {x.name: x.stat().st_size for x in sorted(folder.iterdir()) if x.name != _SIZES}
    )


def _is_whole(folder: Path) -> bool:
    """Returns whether a prepared folder still has all its files, at their full sizes."""
    return (folder / _SIZES).is_file() and (folder / _SIZES).read_bytes() == _sizes(folder).encode()


def _progress(items: Iterable[Any], spec: str) -> Iterable[Any]:
    return progress(items, desc=f"Tokenizing {spec}", delay=5, mininterval=2, leave=False)


def _pieces(spec: str, data: ConfigDict) -> Iterator[Piece]:
    if not readers.is_plain(spec):
        yield from filter(lambda p: p.text, (_document(r, data) for r in _records(spec, data)))
        return
    for path in readers.files_of(spec):
        texts = itertools.pairwise(itertools.chain(readers.chunks(path, data.encoding), [None]))
        for index, (text, following) in enumerate(texts):
            yield Piece(str(text), str(path), index == 0, following is None)


def _document(record: Fields, data: ConfigDict) -> Piece:
    where, fields = record
    if not isinstance(text := fields.get(data.field.lower()), str):
        raise InputError(f"{where}: no `{data.field}` that is a string; give each record one")
    return Piece(text, where)


def _write_text(
    folder: Path, kind: str, spec: str, data: ConfigDict, tokenizer: Tokenizer
) -> About:
    shards, digest, size, blank = Shards(folder, tokenizer.size), hashlib.sha256(), 0, True
    prefix, end = np.array(tokenizer.roles.prefix, int), np.array([tokenizer.eos_id])
    waiting: list[Ids] = []
    for text, where, first, last in _progress(_pieces(spec, data), spec):
        with located(where):
            ids = tokenizer.encode_array(text, data.lossy, continues=not first)
        framed = kind == "documents"
        waiting += [*[prefix] * (framed and first), ids, *[end] * (framed and last)]
        digest.update(raw := text.encode() + b"\0" * (framed and last))
        size, blank = size + len(raw) - (framed and last), blank and text.isspace()
        if len(waiting) > 1000 or len(ids) > 10_000:
            shards.append(np.concatenate(waiting))
            waiting.clear()
    if blank:
        raise InputError(f"{spec} is empty; name a file with text in it")
    shards.append(np.concatenate([*waiting, end[:0]]))
    return About(kind, shards.size, size, digest.hexdigest())


def _examples(spec: str, data: ConfigDict, rewarded: bool = False) -> Iterator[Any]:
    for where, fields in _records(spec, data, rewarded):
        yield from pairs.pair_records(where, fields, data.chat, rewarded)


def _write_pairs(
    folder: Path, kind: str, spec: str, data: ConfigDict, tokenizer: Tokenizer, rewarded: bool
) -> About:
    """Writes pairs, with an index of each one's start, prompt end, end and record offset."""
    shards, digest = Shards(folder, tokenizer.size), hashlib.sha256()
    count, skipped, unanswered = 0, 0, ""
    with (folder / INDEX).open("wb") as index, (folder / RECORDS).open("wb") as stored:
        for record in _progress(_examples(spec, data, rewarded), spec):
            pair, start = pairs.encode_pair(record, tokenizer, data.lossy), shards.size
            if len(pair.tokens) >= data.length:
                if not data.skip_long:
                    fix = "raise --config.data.length, or leave such examples out with "
                    fix += "--config.data.skip_long=true (in evaluation, --length and --skip_long)"
                    raise pairs.too_long(record, pair, data.length, fix)
                skipped += 1
                continue
            shards.append(np.array(pair.tokens, int))
            entry = start, start + pair.prompt_length, shards.size, stored.tell()
            index.write(np.array(entry, np.int64).tobytes())
            stored.write(json.dumps(record[:3], default=str).encode() + b"\n")
            digest.update(json.dumps(record[:2], default=str).encode())
            count += 1
            unanswered = unanswered or ("" if "response" in record.fields else record.where)
    if not count + skipped:
        raise InputError(f"every assistant turn of {spec} has the weight 0; give some the weight 1")
    if not count:
        raise InputError(
            f"every example of {spec} is longer than {data.length} tokens; raise the length"
        )
    return About(kind, shards.size, 0, digest.hexdigest(), count, skipped, unanswered)
