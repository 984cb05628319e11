"""The one way to write a result."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import filelock
import jax

from mdlm.core.errors import InputError
from mdlm.core.paths import Location, in_bucket, location


def check_output(path: str | Location, inputs: Sequence[str | Location | None] = ()) -> None:
    """Refuses, before any work is done, a result file that cannot or must not be written."""
    target = Path(path).resolve()
    sources = [Path(source).resolve() for source in inputs if source]
    if target.suffix == ".py" or any(map(target.is_relative_to, sources)):
        raise InputError(f"{path} is an input or a program; write the result to another file")
    folder = next((parent for parent in target.parents if parent.exists()), target)
    writable = is_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK))
    if target.is_dir() or not (in_bucket(location(path)) or writable):
        raise InputError(f"cannot write {path}; name a file in a folder that you can write to")


def is_stream(path: str | Location) -> bool:
    """A pipe or a device, as /dev/stdout is."""
    named = re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+", str(path))  # Even if a file.
    return bool(named) or (Path(path).exists() and not Path(path).is_file())


def exclusive(path: Path, taken: InputError) -> contextlib.AbstractContextManager[object]:
    """Locks the file at once, or raises `taken`. The lock ends with the process."""
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise taken from None


def write_file(path: str | Location, content: str | bytes) -> None:
    """Replaces the file whole, so that a failure leaves the old one. Only the first host writes."""
    data = content.encode() if isinstance(content, str) else content
    if jax.process_index():
        return
    if in_bucket(path):  # An object appears whole or not at all.
        location(path).write_bytes(data)
        return
    if is_stream(path):
        with Path(path).open("ab") as stream:
            stream.write(data)
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    draft.write_bytes(data)
    draft.replace(target)
