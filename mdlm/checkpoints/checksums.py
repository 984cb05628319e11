"""Writes and verifies the CRC-32 checksums of a checkpoint's files."""

import json
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mdlm.core.errors import InputError, explained
from mdlm.core.paths import Location
from mdlm.core.writing import write_file

CHECKSUMS = "checksums.json"
_CHUNK_BYTES, _THREADS = 2**20, 8


def write_checksums(folder: Location, parts: Iterable[Location]) -> None:
    """Records the checksums of `parts`, which are files or subfolders of `folder`."""
    names = sorted(name for part in parts for name in _file_names(part))
    sums = dict(zip(names, _checksums(folder, names), strict=True))
    write_file(folder / CHECKSUMS, json.dumps({"crc32": sums}, indent=1) + "\n")


def verify_checksums(folder: Location, parts: Iterable[str], fix: str) -> None:
    """Raises `InputError` if a file of `parts` has changed. A folder without checksums passes."""
    if not (folder / CHECKSUMS).exists():
        return
    wanted = set(parts)
    with explained(f"{folder / CHECKSUMS} is damaged", fix):
        stored = json.loads((folder / CHECKSUMS).read_bytes())["crc32"]
        names = [name for name in stored if name.partition("/")[0] in wanted]
    for name, found in zip(names, _checksums(folder, names), strict=True):
        if found != stored[name]:
            cause = "does not match its checksum" if found else "is missing"
            raise InputError(f"{folder / name} {cause}; {fix}")


def _file_names(path: Location) -> Iterator[str]:
    """Yields the paths of the files at or under `path`, relative to its parent."""
    if not path.is_dir():
        yield path.name
        return
    for child in path.iterdir():
        yield from (f"{path.name}/{name}" for name in _file_names(child))


def _checksums(folder: Location, names: list[str]) -> list[str | None]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(_checksum, (folder / name for name in names)))


def _checksum(path: Location) -> str | None:
    if not path.exists():
        return None
    value = 0
    file: Any
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"
