"""Notes, and progress bars that work both in a terminal and in a log file."""

import functools
import re
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30
# C0 but for tab and newline, DEL, C1, and the surrogates that hold a file name's undecodable bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escaped(text: str) -> str:
    """Returns the text with control characters, which a terminal obeys, spelled as in Python."""
    return _CONTROL.sub(lambda control: repr(control[0])[1:-1], text)


class _Lines(tqdm):
    """A `tqdm` that prints a full line periodically, to keep carriage returns out of logs."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        """Does nothing, since there is no bar to erase before other output."""


def progress(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Returns a progress bar on stderr. It takes the same options as `tqdm`."""
    options["desc"] = escaped(options.get("desc") or "")
    if sys.stderr.isatty():
        return tqdm(iterable, **options)
    options |= dict.fromkeys(["mininterval", "maxinterval"], _SECONDS_BETWEEN_LINES)
    options |= {"iterable": iterable, "ncols": 0, "leave": False, "miniters": 1}
    return _Lines(**options)


def say(note: str) -> None:
    """Prints a note on stderr, with its control characters escaped."""
    print(escaped(note), file=sys.stderr, flush=True)


@functools.cache
def say_once(note: str) -> None:
    """Prints a note on stderr, unless this process has printed it before."""
    say(note)
