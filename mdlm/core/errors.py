"""The one error that users are meant to read."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator

_EXHAUSTED = re.compile("RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)


class InputError(ValueError):
    """Something that the user can mend. The message is one line: the cause, then the fix."""


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Says which file, line or example the enclosed code's errors are about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


@contextlib.contextmanager
def explained(failure: str, fix: str, *kinds: type[Exception]) -> Iterator[None]:
    """Makes one of ours from somebody else's exception, of these `kinds` or else of any."""
    kinds = kinds or (Exception,)
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{failure} ({describe(error)}); {fix}") from error


@contextlib.contextmanager
def out_of_memory(fix: str) -> Iterator[None]:
    """Reports a failed allocation, on the host or on a device, with the setting to lower."""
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
    """The fix for an unknown name."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def describe(error: BaseException) -> str:
    """Somebody else's exception, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
