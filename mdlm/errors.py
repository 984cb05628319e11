"""The one error that users are meant to read."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something that the user can mend. The message is one line: the cause, then the fix."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The fix for an unknown name."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def describe(error: BaseException) -> str:
    """Somebody else's exception, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
