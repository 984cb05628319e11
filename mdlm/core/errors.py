"""The user-facing `InputError`, and helpers that convert other exceptions to it."""

import contextlib
import difflib
import errno
import re
from collections.abc import Iterable, Iterator

# How XLA, its CPU kernels, CUDA's libraries and Python's threads report a failed allocation.
_EXHAUSTED = re.compile(
    "RESOURCE_EXHAUSTED|out.of.memory|bad_alloc|ALLOC_FAILED|(failed to|cannot) allocate"
    "|can't start new thread",
    re.IGNORECASE,
)
_ABBREVIATIONS = {"lr": "learning_rate", "wd": "weight_decay", "bs": "batch_size"}
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_CLOSE = 0.75


class InputError(ValueError):
    """An error that the user can fix. Its message is one line: the cause, then the fix."""


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Prefixes any `InputError` raised inside with `where`: a file, line or example."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


@contextlib.contextmanager
def explained(failure: str, fix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Converts exceptions of the given `kinds` (by default, all) to an `InputError`."""
    kinds = kinds or (Exception,)
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{failure} ({describe(error)}); {fix}") from error


@contextlib.contextmanager
def out_of_memory(fix: str) -> Iterator[None]:
    """Converts a host or device allocation failure to an `InputError` that suggests `fix`."""
    try:
        yield
    except InputError:
        raise
    except (MemoryError, RuntimeError, ValueError) as error:  # XLA raises the last two.
        text = " ".join(str(error).split())
        if not isinstance(error, MemoryError) and not _EXHAUSTED.search(text):
            raise
        size = re.search(r"\d[\d.]* ?(bytes|[KMGT]i?B?)\b", text)
        raise InputError(f"out of memory{f' for {size[0]}' if size else ''}; {fix}") from error


@contextlib.contextmanager
def writing_to(path: object) -> Iterator[None]:
    """Puts `path` in any `OSError` raised inside. Python names no file when a write fails."""
    try:
        yield
    except OSError as error:
        if error.errno:
            error.filename = str(path)
        raise


def write_failure(path: object, error: OSError) -> str:
    """Returns the message for a file that could not be written."""
    fix = "check the path and its permissions"
    if error.errno in NO_ROOM:
        fix = "make room there, or write to another disk, and run it again"
    return f"cannot write {path} ({error.strerror or error}); {fix}"


def check_format(path: object, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{path} has format {version}, and this version reads up to {newest}; upgrade mdlm"
        )


def suggest(name: str, known: Iterable[str], otherwise: str = "check its spelling") -> str:
    """Returns a hint for an unknown name: a close known name, or else all if they are few."""
    known, (section, _, leaf) = sorted(known), name.rpartition(".")
    leaf = _ABBREVIATIONS.get(leaf, leaf)

    def closeness(other: str) -> tuple[float, float]:
        """Compares the last parts of dotted names. The section only breaks ties."""
        its_section, _, its_leaf = other.rpartition(".")
        pairs = (leaf, its_leaf), (section, its_section)
        ratio, sections = (difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        return max(ratio, _CLOSE * (leaf in its_leaf.split("_"))), sections

    if known and closeness(closest := max(known, key=closeness))[0] >= _CLOSE:
        return f"did you mean {closest!r}?"
    return f"choose from {', '.join(known)}" if 0 < len(known) <= 20 else otherwise


def describe(error: BaseException) -> str:
    """Returns an exception's type and message, shortened to one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
