"""Streaming parsers for lines, tables and JSON. Each record comes with its first line number."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

Line = tuple[int, str]
Numbered = tuple[int, dict[str, Any] | str]  # A line number, with a record or a title line.

LONGEST = 2**24  # The maximum characters in a record. A long novel has a quarter as many.
DEEPEST = 100  # The maximum nesting depth of JSON.
TITLES = 5  # The maximum number of title lines above a header.
_TOO_LONG = f"the record is longer than {LONGEST:,} characters; split it"
_TOO_DEEP = f"the JSON is nested more than {DEEPEST} deep; flatten it"
_ONE_COLUMN = "\x1f"  # A delimiter that does not occur in text.
_IN_QUOTES = re.compile(r'"(?:[^"]++|"")*+(?:"\n?)?')  # A quoted cell, or its first line.

csv.field_size_limit(max(csv.field_size_limit(), LONGEST))


class BadLine(Exception):
    def __init__(self, number: int, cause: str) -> None:
        self.number, self.cause = number, cause


def numbered_lines(file: Any) -> Iterator[Line]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST + 1), ""), 1):
        if len(line) > LONGEST and not line.endswith("\n"):
            raise BadLine(number, _TOO_LONG)
        # Concatenated files have a byte-order mark at the start of each part.
        yield number, line.removeprefix("\ufeff")


class Header(NamedTuple):
    number: int
    delimiter: str
    cells: list[str]


def find_header(
    lines: Iterator[Line], names: Sequence[str]
) -> tuple[Iterator[Line], Header | None]:
    """Returns all the lines again, and the first header line with a column in `names`, if any."""
    seen, top = [], []
    for number, line in lines:
        seen.append((number, line))
        top += [(number, line)] * _filled(line)
        if len(top) > TITLES:
            break
    lines = itertools.chain(seen, lines)
    if not (found := [x for line in top if (x := _as_header(line, names))]):
        return lines, None
    header = found[0]
    if wider := [x for x in found if len(x.cells) > len(header.cells)]:
        cause = f"this or line {wider[0].number} may be the header"
        raise BadLine(header.number, f"{cause}; remove the title, or put the cell in quotes")
    above = [_split(line, header.delimiter) for number, line in top if number < header.number]
    rows_above = sum(len(row) == len(header.cells) > 1 and all(row) for row in above)
    # Below two or more full rows, the match is a data row that happens to contain the name.
    return lines, header if rows_above < 2 else None


def _filled(line: str) -> bool:
    return bool(line.strip(",;\t \n"))


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter))


def _as_header(line: Line, names: Sequence[str]) -> Header | None:
    readings = (Header(line[0], mark, _split(line[1], mark)) for mark in _ONE_COLUMN + ",;\t")
    fitting = (x for x in readings if any(cell.strip().lower() in names for cell in x.cells))
    return max(fitting, key=lambda x: len(x.cells), default=None)


def table(lines: Iterator[Line], header: Header | None) -> Iterator[Numbered]:
    """Yields a table's rows. With no `header`, the first line is used, so errors can list it."""
    for number, line in lines:
        if _filled(line):
            header = header or Header(number, max(",;\t", key=line.count), [])
            if number == header.number:
                texts = itertools.chain([line], (text for _, text in lines))
                yield from _rows(texts, header)
            else:
                yield number, line.strip()


def _rows(texts: Iterator[str], header: Header) -> Iterator[Numbered]:
    number, mark, cells = header
    spaced = bool(cells[1:]) and all(cell.startswith(" ") for cell in cells[1:])  # As in `a, b`.
    texts = _quoted(texts) if mark == _ONE_COLUMN else texts
    reader = csv.reader(texts, delimiter=mark, skipinitialspace=spaced, strict=True)
    try:
        given = next(reader)
        columns = [name if name.strip() else f"column {i}" for i, name in enumerate(given, 1)]
        if twice := _repeated(columns):
            raise BadLine(number, f"the column {twice[0]!r:.60} appears twice; rename one")
        number = header.number + reader.line_num
        for row in reader:
            if any(cell.strip() for cell in row):
                if len(row) > len(columns):
                    fix = f"give each one cell, in quotes if it holds a {mark!r}"
                    raise BadLine(number, f"{len(row)} cells under {len(columns)} columns; {fix}")
                if row == given and row[1:]:
                    raise BadLine(number, "the header stands again; remove it here")
                named = zip(columns, given, row, strict=False)  # Last cells may be missing.
                yield number, {name: cell for name, own, cell in named if own.strip() or cell}
            number = header.number + reader.line_num
    except csv.Error as error:
        fix = "put a whole cell in quotes, and double those inside"
        cause = str(error).replace(f"'{_ONE_COLUMN}'", "the end of the line")
        raise BadLine(number, f"bad CSV: {cause}; {fix}") from None


def _quoted(lines: Iterator[str]) -> Iterator[str]:
    """Quotes each line of a single column, unless it is a cell in quotes or a part of one."""
    inside = False
    for line in lines:
        if not (inside or _IN_QUOTES.fullmatch(line)):
            line = '"{}"\n'.format(line.removesuffix("\n").replace('"', '""'))
        inside ^= line.count('"') % 2 == 1
        yield line


def _repeated(names: Sequence[str]) -> list[str]:
    return [a for a, b in itertools.pairwise(sorted(names)) if a == b]


def json_objects(file: Any, bare: str) -> Iterator[Numbered]:
    """Yields JSON objects from an array or a sequence. A string becomes the field `bare`."""
    text = _Json(file)
    values = text.array() if text.takes("[") else iter(text.value, None)
    for number, value in values:
        if not isinstance(value, dict | str):
            raise BadLine(number, 'not a JSON object; write each record as in {"prompt": "..."}')
        yield number, value if isinstance(value, dict) else {bare: value}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"{_repeated([name for name, _ in pairs])[0]!r:.60} stands twice")
    return fields


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST):
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for each in inner for x in each if isinstance(x, dict | list)]
        if not level:
            return False
    return True


class _Json:
    """An incremental JSON reader, whose buffer grows until the next value fits."""

    _SPACE = re.compile("[\\s\ufeff]*")
    _decoder = json.JSONDecoder(object_pairs_hook=_unique)

    def __init__(self, file: Any) -> None:
        self._file, self._text, self._at, self._line = file, "", 0, 1

    def takes(self, mark: str) -> bool:
        if found := self._peek() == mark:
            self._at += 1
        return found

    def array(self) -> Iterator[tuple[int, Any]]:
        while not self.takes("]"):
            yield self.value() or self._refuse("the array is not closed; end it with ]")
            if not self.takes(",") and self._peek() not in ("]", ""):
                self._refuse("no comma before this record of the array; add one")
        if self._peek():
            self._refuse("more follows the array; write one array, or an object on each line")

    def value(self) -> tuple[int, Any] | None:
        """Returns the next value with its line number, or None at the end of the file."""
        while self._peek():
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # JSON tokens never span lines, so more input cannot fix an error before a newline.
                if "\n" in self._text[error.pos :] or not self._grow():
                    line = self._line + self._text.count("\n", self._at, error.pos)
                    found = f"{self._text[error.pos :][:12]!r} on line {line}"
                    cause = f"{error.msg.removesuffix(' at')} at {found}"
                    self._refuse(f"not a JSON object ({cause}); mend it")
            except ValueError as error:
                self._refuse(f"not a JSON object ({error!s:.80}); mend it")
            except RecursionError:
                self._refuse(_TOO_DEEP)
            else:
                if isinstance(value, dict) and _too_deep(value):
                    self._refuse(_TOO_DEEP)
                number = self._line
                self._move(end)
                return number, value
        return None

    def _peek(self) -> str:
        while True:
            self._move(self._SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _grow(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) >= LONGEST:
            self._refuse(_TOO_LONG)
        more = self._file.read(min(max(len(rest), 2**16), LONGEST - len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)

    def _refuse(self, cause: str) -> NoReturn:
        raise BadLine(self._line, cause) from None
