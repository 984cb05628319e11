"""Reads user files as text or as records, with errors that name the file and line."""

import codecs
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xopen import xopen

from mdlm.core.errors import InputError, explained, located
from mdlm.core.plugins import optional_module
from mdlm.core.progress import say_once
from mdlm.data import layouts, parsers
from mdlm.data.messages import is_target
from mdlm.data.parsers import BadLine, Numbered

Fields = tuple[str, dict[str, Any]]  # A record's location ("file, line N") and its fields.

# These field names come out in lower case, and identify a table's header line.
NAMES = "prompt", "messages", "response", "question", "answer"
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_COMPRESSED = ".gz", ".zst", ".zstd", ".xz", ".bz2"
_NAME_ENCODING = (
    "name the encoding of all the files with --encoding (in training, --config.data.encoding)"
)


class Reading(NamedTuple):
    """The options for reading a file of records."""

    encoding: str = "utf-8"
    columns: str = ""  # The data's own names for the standard fields, as in "prompt=query".
    chat: bool = False  # Whether prompts will be put into a chat template.
    bare: str = "prompt"  # The field that a record is taken for, if it is only a JSON string.


class Record(NamedTuple):
    """One example from a file."""

    prompt: str
    fields: dict[str, Any]  # All fields other than the prompt.
    where: str  # "file, line N", for error messages.
    ids: tuple[int, ...] = ()  # The prompt's tokens, if it was given as tokens.


class TextFile(contextlib.AbstractContextManager):
    """A text file, which may be compressed. It drops a byte-order mark, and reads CRLF as LF.

    An `encoding` of None is for a file that must be UTF-8, since no option names its encoding.
    """

    def __init__(self, path: str | Path, encoding: str | None = "utf-8") -> None:
        self._fix = "save it as UTF-8" + f", or {_NAME_ENCODING}" * (encoding is not None)
        encoding = "utf-8" if encoding is None else encoding
        try:
            "".encode(encoding)
        except (LookupError, ValueError):
            fix = "use one such as utf-8 or cp1252"
            raise InputError(f"{encoding!r} is no encoding; {fix}") from None
        self._path, self._encoding = path, encoding
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        self._file = self._explained(lambda: xopen(Path(path), "rt", encoding=codec, threads=0))

    def read(self, size: int = -1) -> str:
        return self._checked(self._explained(lambda: self._file.read(size)))

    def readline(self, size: int = -1) -> str:
        return self._checked(self._explained(lambda: self._file.readline(size)))

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _checked(self, text: str) -> str:
        if "\0" in text:
            cause = f"{self._path} has NUL characters, so it is not text or it is UTF-16"
            raise InputError(f"{cause}; unpack it, {self._fix}")
        return text

    def _explained(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except UnicodeError as error:
            cause = f"{self._path} is not {self._encoding.upper()}"
            raise InputError(f"{cause}; {self._fix}") from error
        except Exception as error:  # Each decompressor has its own kind.
            cause = f"cannot read {self._path}: {getattr(error, 'strerror', None) or error}"
            raise InputError(f"{cause}; check the path and the file") from error


def read_text(path: str | Path, encoding: str | None = None) -> str:
    with TextFile(path, encoding) as file:
        text = file.read().removeprefix("\ufeff")
    if not text.strip():
        raise InputError(f"{path} is empty; name a file with text in it")
    return text


# Finds the records in the numbered lines of a file that has no header.
LineParser = Callable[[Iterable[parsers.Line]], Iterator[Numbered]]


def stream_fields(
    path: str | Path,
    reading: Reading,
    names: Sequence[str] = NAMES,
    parse: LineParser | None = None,
) -> Iterator[Fields]:
    """Yields a file's records, reading JSON, CSV or Parquet according to its suffix.

    Any other file has one prompt per line, unless `parse` is given to find the records.
    """
    if saved_split(path):
        rows = _saved(path)
    elif _suffix(path) == ".parquet":
        rows = _parquet(path)
    else:
        own = filter(None, layouts.parse_columns(reading.columns).values())
        rows = _text(path, reading, (*names, *own, "instruction"), parse)
    return named(rows, reading, names)


def named(rows: Iterable[Fields], reading: Reading, names: Sequence[str]) -> Iterator[Fields]:
    """Applies `reading.columns`, and lowercases and strips the keys that match `names`."""
    columns = layouts.parse_columns(reading.columns)
    for where, fields in rows:
        with located(where):
            fields = layouts.renamed(fields, columns) if columns else fields
        result: dict[str, Any] = {}
        for key, value in fields.items():
            name = key.strip().lower() if key.strip().lower() in names else key
            if name in result:
                raise InputError(f"{where}: `{name}` stands twice, once as {key!r}; rename one")
            result[name] = value
        yield where, result


def stream_records(
    path: str | Path,
    reading: Reading = Reading(),
    keys: Sequence[str] = (),
    parse: LineParser | None = None,
) -> Iterator[Record]:
    """Yields a file's prompts. The first of `keys` that a record has is its prompt as it stands.

    If a chat ends with the assistant's turn, that is the expected `response` to the rest.
    """
    where = None
    for where, fields in stream_fields(path, reading, (*NAMES, *keys), parse):
        if key := next(filter(fields.__contains__, keys), None):
            fields["prompt"] = fields.pop(key)
        with located(where):
            fields = layouts.standard(fields, reading.chat)
        messages = fields.get("messages", ())
        if messages[1:] and is_target(messages[-1]):
            messages, reply = messages[:-1], messages[-1]["content"]
            fields = {"response": reply} | fields | {"messages": messages}
        own = isinstance(fields.get("prompt"), str)
        yield Record(fields.pop("prompt") if own else messages[-1]["content"], fields, where)
    if where is None:
        raise InputError(f"{path} is empty, or has a header and no rows; add a row for each prompt")


def holds_records(path: str | Path) -> bool:
    return _suffix(path) in (*_JSON, *_TABLES, ".parquet") or saved_split(path)


def saved_split(path: str | Path) -> bool:
    """Returns whether `path` is a folder that `datasets.Dataset.save_to_disk` wrote."""
    return all(Path(path, name).is_file() for name in ("state.json", "dataset_info.json"))


def _suffix(path: str | Path) -> str:
    name = Path(str(path).lower())
    return name.with_suffix("").suffix if name.suffix in _COMPRESSED else name.suffix


def _saved(path: str | Path) -> Iterator[Fields]:
    datasets = optional_module("datasets", extra="data")
    with explained(f"cannot read the data set in {path}", "save it again"):
        for number, fields in enumerate(datasets.load_from_disk(str(Path(path).resolve())), 1):
            yield f"{path}, example {number}", fields


def _parquet(path: str | Path) -> Iterator[Fields]:
    parquet = optional_module("pyarrow.parquet", extra="data")
    failure = f"cannot read {path}", "check the path and the file"
    with explained(*failure, OSError, ValueError), Path(path).open("rb") as file:
        batches = parquet.ParquetFile(file).iter_batches(batch_size=256)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from ((f"{path}, row {i}", fields) for i, fields in enumerate(rows, 1))


def _text(
    path: str | Path, reading: Reading, names: Sequence[str], parse: LineParser | None
) -> Iterator[Fields]:
    if Path(path, "dataset_dict.json").is_file():
        raise InputError(f"{path} holds several splits; name the folder of one, as in {path}/test")
    with TextFile(path, reading.encoding) as file:
        try:
            for number, found in _parsed(file, _suffix(path), names, parse, reading.bare):
                if isinstance(found, str):
                    say_once(f"{path}, line {number}: read {found[:60]!r} as a title")
                else:
                    yield f"{path}, line {number}", found
        except BadLine as error:
            raise InputError(f"{path}, line {error.number}: {error.cause}") from None


def _parsed(
    file: TextFile, suffix: str, names: Sequence[str], parse: LineParser | None, bare: str
) -> Iterator[Numbered]:
    if suffix in _JSON:
        return parsers.json_objects(file, bare)
    lines = parsers.numbered_lines(file)
    if suffix in _TABLES:
        lines, header = parsers.find_header(lines, names)
        if header or not parse:
            return parsers.table(lines, header)
    texts = ((number, line.removesuffix("\n")) for number, line in lines)
    return parse(texts) if parse else ((n, {"prompt": x}) for n, x in texts if x.strip())
