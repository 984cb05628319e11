"""Reads user files as text or as records, with errors that name the file and line."""

import codecs
import contextlib
import functools
import gzip
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mdlm.core.errors import InputError, explained, located
from mdlm.core.plugins import optional_module
from mdlm.core.progress import say_once
from mdlm.data import chat, parsers
from mdlm.data.parsers import BadLine, Numbered

Fields = tuple[str, dict[str, Any]]  # A record's location ("file, line N") and its fields.

# The known field names. They match in any letter case, and identify a table's header line.
NAMES = "prompt", "messages", "response", "question", "answer"
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")


class Record(NamedTuple):
    """One example from a file."""

    prompt: str
    fields: dict[str, Any]  # All fields other than the prompt.
    where: str  # "file, line N", for error messages.
    ids: tuple[int, ...] = ()  # The prompt's tokens, if it was given as tokens.


@contextlib.contextmanager
def open_text(path: str | Path, encoding: str = "utf-8") -> Iterator[Any]:
    """Opens a text file. It decompresses `.gz`, drops a byte-order mark and reads CRLF as LF."""
    opener: Any = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(f"{encoding!r} is no encoding; use one such as utf-8 or cp1252") from None
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with opener(path, "rt", encoding=codec) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding.upper()}; save it as UTF-8, or name the encoding of all "
            "the files with --encoding (in training, --config.data.encoding)"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}; check the path and the file") from error


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    with open_text(path, encoding) as file:
        text = file.read().removeprefix("\ufeff")
    if not text.strip():
        raise InputError(f"{path} is empty; name a file with text in it")
    return text


# Finds the records in the numbered lines of a file that has no header.
LineParser = Callable[[Iterable[parsers.Line]], Iterator[Numbered]]


def stream_fields(
    path: str | Path,
    encoding: str = "utf-8",
    names: Sequence[str] = NAMES,
    parse: LineParser | None = None,
) -> Iterator[Fields]:
    """Yields a file's records, reading JSON, CSV or Parquet according to its suffix.

    Any other file has one prompt per line, unless `parse` is given to find the records.
    """
    rows = _parquet(path) if _suffix(path) == ".parquet" else _text(path, encoding, names, parse)
    return ((where, normalize_keys(where, fields, names)) for where, fields in rows)


def stream_records(
    path: str | Path,
    encoding: str = "utf-8",
    keys: Sequence[str] = ("prompt",),
    parse: LineParser | None = None,
) -> Iterator[Record]:
    """Yields records whose prompt is the first of `keys` present, or else the last chat message."""
    where = None
    for where, fields in stream_fields(path, encoding, (*NAMES, *keys), parse):
        key = next(filter(fields.__contains__, keys), "prompt")
        if key not in fields and "messages" not in fields:
            raise InputError(f"{where}: no `prompt` field among {[*fields]!r:.200}; name one so")
        with located(where):
            prompt = fields.pop(key) if key in fields else chat.last_turn(fields["messages"])
        if not isinstance(prompt, str):
            raise InputError(f"{where}: the prompt is {prompt!r:.60}; write it as a string")
        yield Record(prompt, fields, where)
    if where is None:
        raise InputError(f"{path} is empty, or has a header and no rows; add a row for each prompt")


def normalize_keys(where: str, fields: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Lowercases and strips the keys that match `names`. Other keys are left as they are."""
    result: dict[str, Any] = {}
    for key, value in fields.items():
        name = key.strip().lower() if key.strip().lower() in names else key
        if name in result:
            raise InputError(f"{where}: `{name}` stands twice, once as {key!r}; rename one")
        if name == "messages" and isinstance(value, list):
            turn = functools.partial(normalize_keys, where, names=("role", "content"))
            value = [turn(each) if isinstance(each, dict) else each for each in value]
        result[name] = value
    return result


def holds_records(path: str | Path) -> bool:
    return _suffix(path) in (*_JSON, *_TABLES, ".parquet")


def _suffix(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def _parquet(path: str | Path) -> Iterator[Fields]:
    parquet = optional_module("pyarrow.parquet", extra="data")
    failure = f"cannot read {path}", "check the path and the file"
    with explained(*failure, OSError, ValueError), Path(path).open("rb") as file:
        batches = parquet.ParquetFile(file).iter_batches(batch_size=256)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from ((f"{path}, row {i}", fields) for i, fields in enumerate(rows, 1))


def _text(
    path: str | Path, encoding: str, names: Sequence[str], parse: LineParser | None
) -> Iterator[Fields]:
    with open_text(path, encoding) as file:
        try:
            for number, found in _parsed(file, _suffix(path), names, parse):
                if isinstance(found, str):
                    say_once(f"{path}, line {number}: read {found[:60]!r} as a title")
                else:
                    yield f"{path}, line {number}", found
        except BadLine as error:
            raise InputError(f"{path}, line {error.number}: {error.cause}") from None


def _parsed(
    file: Any, suffix: str, names: Sequence[str], parse: LineParser | None
) -> Iterator[Numbered]:
    if suffix in _JSON:
        return parsers.json_objects(file)
    lines = parsers.numbered_lines(file)
    if suffix in _TABLES:
        lines, header = parsers.find_header(lines, names)
        if header or not parse:
            return parsers.table(lines, header)
    filled = ((number, line.removesuffix("\n")) for number, line in lines if line.strip())
    return parse(filled) if parse else ((n, {"prompt": x}) for n, x in filled)
