"""Checks output paths and writes result files atomically."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import filelock
import jax

from mdlm.core.errors import InputError, writing_to
from mdlm.core.paths import Location, in_bucket, location


def check_output(path: str | Location, inputs: Sequence[str | Location | None] = ()) -> None:
    """Raises `InputError` if `path` is not writable, or would overwrite an input or a program."""
    target = Path(path).resolve()
    sources = [Path(source).resolve() for source in inputs if source]
    if target.suffix == ".py" or any(map(target.is_relative_to, sources)):
        raise InputError(f"{path} is an input or a program; write the result to another file")
    folder = next((parent for parent in target.parents if parent.exists()), target)
    writable = is_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK))
    if target.is_dir() or not (in_bucket(location(path)) or writable):
        raise InputError(f"cannot write {path}; name a file in a folder that you can write to")


def is_stream(path: str | Location) -> bool:
    """Returns whether `path` is a pipe or a device, such as /dev/stdout."""
    # These count as streams even when they are redirected to a file.
    named = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+", str(path))
    return bool(named) or (Path(path).exists() and not Path(path).is_file())


def exclusive(path: Path, taken: InputError) -> contextlib.AbstractContextManager[object]:
    """Locks the file without waiting, or raises `taken`. The lock is freed on process exit."""
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise taken from None


def write_file(path: str | Location, content: str | bytes) -> None:
    """Writes a file atomically, so a failure keeps the old one. Only the first host writes."""
    data = content.encode() if isinstance(content, str) else content
    if jax.process_index():
        return
    with writing_to(path):
        _write(path, data)


def _write(path: str | Location, data: bytes) -> None:
    if in_bucket(path):  # Writes to a bucket are already atomic.
        location(path).write_bytes(data)
        return
    if is_stream(path):
        with Path(path).open("ab") as stream:
            stream.write(data)
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    try:
        draft.write_bytes(data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
