"""The user-facing `InputError`, and helpers that convert other exceptions to it."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator

_EXHAUSTED = re.compile("RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)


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


def check_format(path: object, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{path} has format {version}, and this version reads up to {newest}; upgrade mdlm"
        )


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a hint for an unknown name: the closest known name, or else all of them."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def describe(error: BaseException) -> str:
    """Returns an exception's type and message, shortened to one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
