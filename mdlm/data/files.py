"""The one reader of users' files, and the one way to write a result."""

import codecs
import contextlib
import csv
import gzip
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mdlm.data import chat
from mdlm.errors import InputError, describe, located
from mdlm.folders import Location, in_bucket, location
from mdlm.parallel import hosts
from mdlm.plugins import optional_module

Fields = tuple[str, dict[str, Any]]  # Where a record is, as "file, line N", and what it holds.

csv.field_size_limit(2**26)  # The default is shorter than many a document.


class Record(NamedTuple):
    """One example from a file."""

    prompt: str
    fields: dict[str, Any]  # All the others.
    where: str  # "file, line N", for messages.


@contextlib.contextmanager
def open_text(path: str | Path, encoding: str = "utf-8") -> Iterator[Any]:
    """Unpacks `.gz`, drops a byte-order mark, and reads CRLF as LF."""
    opener: Any = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise InputError(f"{encoding!r} is no encoding; use one such as utf-8 or cp1252") from None
    try:
        with opener(path, "rt", encoding=codec) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding.upper()}; save it as UTF-8, or name its encoding with "
            "--encoding (in training, --config.data.encoding)"
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {cause}; check the path and the file") from error


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    with open_text(path, encoding) as file:
        text = file.read()
    if not text.strip():
        raise InputError(f"{path} is empty; name a file with text in it")
    return text


def stream_fields(path: str | Path, encoding: str = "utf-8") -> Iterator[Fields]:
    """JSON Lines, CSV or Parquet, by the suffix, or else a prompt a line. Skips blank lines."""
    if _suffix(path) == ".parquet":
        yield from _parquet(path)
        return
    with open_text(path, encoding) as file:
        for line, fields in _READERS.get(_suffix(path), _lines)(file, path):
            yield f"{path}, line {line}", fields


def read_records(
    path: str | Path, prompt_fields: Sequence[str] = ("prompt",), encoding: str = "utf-8"
) -> list[Record]:
    """A chat has `messages`, and its last one stands for the prompt."""
    records = []
    for where, fields in stream_fields(path, encoding):
        key = find_field(fields, *prompt_fields)
        if key is None and "messages" not in fields:
            raise InputError(f"{where}: no `prompt` field among {list(fields)}; name one so")
        with located(where):
            prompt = fields.pop(key) if key else chat.checked(fields["messages"])[-1]["content"]
        if not isinstance(prompt, str):
            raise InputError(f"{where}: the prompt is {prompt!r:.60}; write it as a string")
        records.append(Record(prompt, fields, where))
    if not records:
        raise InputError(f"{path} is empty, or has a header and no rows; add a row for each prompt")
    return records


def find_field(fields: Iterable[str], *names: str) -> str | None:
    """The first of `names` among `fields`, as the file spells it."""
    return next((key for name in names for key in fields if key.strip().lower() == name), None)


def holds_records(path: str | Path) -> bool:
    return _suffix(path) in (*_READERS, ".parquet")


def _suffix(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def _parquet(path: str | Path) -> Iterator[Fields]:
    parquet = optional_module("pyarrow.parquet", extra="data")
    try:
        with Path(path).open("rb") as file:
            batches = parquet.ParquetFile(file).iter_batches(batch_size=256)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"{path}, row {i}", fields) for i, fields in enumerate(rows, 1))
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read {path} ({describe(error)}); check the path and the file"
        ) from error


def _numbered(file: Iterable[str]) -> Iterator[tuple[int, str]]:
    return (
        (number, line.removesuffix("\n")) for number, line in enumerate(file, 1) if line.strip()
    )


def _lines(file: Iterable[str], path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    return ((number, {"prompt": line}) for number, line in _numbered(file))


def _json_lines(file: Iterable[str], path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in _numbered(file):
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise InputError(f"{path}, line {number}: not a JSON object; write one on each line")
        yield number, fields


def _csv(file: Iterable[str], path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    ahead, lines = itertools.tee(file)
    delimiter = max(",;\t", key=next(filter(str.strip, ahead), "").count)
    del ahead  # Or it would hold every line.
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header = next(rows, [])
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise csv.Error(f"the column {repeated[0]!r} appears twice; rename one")
        for row in rows:
            if len(row) != len(header):
                raise csv.Error(f"{len(row)} cells under {len(header)} columns; quote any commas")
            cells = zip(header, row, strict=True)
            yield reader.line_num, {name: cell for name, cell in cells if name or cell}
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: bad CSV: {error}") from error


_READERS = dict.fromkeys([".jsonl", ".ndjson", ".json"], _json_lines) | {".csv": _csv, ".tsv": _csv}


def check_output(path: str | Location, inputs: Sequence[str | Location | None] = ()) -> None:
    """Refuses, before any work is done, a result file that cannot or must not be written."""
    target = Path(path).resolve()
    sources = [Path(source).resolve() for source in inputs if source]
    if target.suffix == ".py" or any(map(target.is_relative_to, sources)):
        raise InputError(f"{path} is an input or a program; write the result to another file")
    folder = next((parent for parent in target.parents if parent.exists()), target)
    writable = not target.is_dir() and folder.is_dir() and os.access(folder, os.W_OK)
    if not (in_bucket(location(path)) or writable):
        raise InputError(f"cannot write {path}; name a file in a folder that you can write to")


def write_file(path: str | Location, content: str | bytes) -> None:
    """Replaces the file whole, so that a failure leaves the old one. Only the first host writes."""
    data = content.encode() if isinstance(content, str) else content
    if not hosts.is_first():
        return
    if in_bucket(path):  # An object appears whole or not at all.
        location(path).write_bytes(data)
        return
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device, as /dev/stdout is.
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    draft.write_bytes(data)
    draft.replace(target)
