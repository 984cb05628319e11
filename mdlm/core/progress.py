"""Notes, and progress bars that work both in a terminal and in a log file."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class _Lines(tqdm):
    """A `tqdm` that prints a full line periodically, to keep carriage returns out of logs."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        """Does nothing, since there is no bar to erase before other output."""


def progress(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Returns a progress bar on stderr. It takes the same options as `tqdm`."""
    if sys.stderr.isatty():
        return tqdm(iterable, **options)
    options |= dict.fromkeys(["mininterval", "maxinterval"], _SECONDS_BETWEEN_LINES)
    options |= {"iterable": iterable, "ncols": 0, "leave": False, "miniters": 1}
    return _Lines(**options)


@functools.cache
def say_once(note: str) -> None:
    """Prints a note on stderr, unless this process has printed it before."""
    print(note, file=sys.stderr)
