"""Progress bars that suit a terminal and a log file alike."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class _Lines(tqdm):
    """Prints a whole line now and then, where a bar would fill a log with carriage returns."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            print(self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        """There is no bar that must make room for other output."""


def progress(iterable: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A `tqdm` on stderr, which takes the same options."""
    if sys.stderr.isatty():
        return tqdm(iterable, **options)
    options |= dict.fromkeys(["mininterval", "maxinterval"], _SECONDS_BETWEEN_LINES)
    options |= {"iterable": iterable, "ncols": 0, "leave": False, "miniters": 1}
    return _Lines(**options)
