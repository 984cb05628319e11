"""The one reader of users' files, and the one way to write a result."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mdlm.errors import InputError


class Record(NamedTuple):
    """One example from a file."""

    prompt: str
    fields: dict[str, Any]  # All the others.
    where: str  # "file, line N", for messages.


def read_text(path: str | Path) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from error
    if not text.strip():
        raise InputError(f"{path} is empty; name a file with text in it")
    return text


def read_records(path: str | Path, prompt_fields: Sequence[str] = ("prompt",)) -> list[Record]:
    """Reads JSON Lines or CSV, told by the suffix, or else a prompt a line. Skips blank lines."""
    rows = _READERS.get(Path(path).suffix.lower(), _lines)(read_text(path), path)
    records = []
    for line, fields in rows:
        where = f"{path}, line {line}"
        key = find_field(fields, *prompt_fields)
        if key is None:
            raise InputError(f"{where}: no `prompt` field among {list(fields)}; name one so")
        prompt = fields.pop(key)
        if not isinstance(prompt, str):
            raise InputError(f"{where}: the prompt is {json.dumps(prompt)}; write it as a string")
        records.append(Record(prompt, fields, where))
    if not records:
        raise InputError(f"{path} has a header and no rows; add a row for each prompt")
    return records


def find_field(fields: Iterable[str], *names: str) -> str | None:
    """The first of `names` among `fields`, as the file spells it."""
    return next((key for name in names for key in fields if key.strip().lower() == name), None)


def holds_records(path: str | Path) -> bool:
    """Whether the suffix is that of JSON Lines or CSV."""
    return Path(path).suffix.lower() in _READERS


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _lines(text: str, path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    return ((number, {"prompt": line}) for number, line in _numbered(text))


def _json_lines(text: str, path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in _numbered(text):
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise InputError(f"{path}, line {number}: not a JSON object; write one on each line")
        yield number, fields


def _csv(text: str, path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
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


def check_output(path: str | Path, inputs: Sequence[str | Path | None] = ()) -> None:
    """Refuses, before any work is done, a result file that cannot or must not be written."""
    target = Path(path).resolve()
    sources = [Path(source).resolve() for source in inputs if source]
    if target.suffix == ".py" or any(map(target.is_relative_to, sources)):
        raise InputError(f"{path} is an input or a program; write the result to another file")
    folder = next((parent for parent in target.parents if parent.exists()), target)
    if target.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {path}; name a file in a folder that you can write to")


def write_file(path: str | Path, content: str | bytes) -> None:
    """Replaces the file whole, so that a failure leaves the old one."""
    data = content.encode() if isinstance(content, str) else content
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device, as /dev/stdout is.
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    draft.write_bytes(data)
    draft.replace(target)
