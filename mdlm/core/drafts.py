"""Writes a folder atomically, and leaves no partial one behind."""

import contextlib
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

_SUFFIX, _LOCK = ".mdlm-partial", "lock"


@contextlib.contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """Yields a hidden folder that becomes `target` if the block succeeds, and is otherwise removed.

    It first removes the drafts that killed processes left beside `target`.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    for other in target.parent.glob(f".*{_SUFFIX}"):
        # A live process holds its draft's lock. `Timeout` is an `OSError`.
        with contextlib.suppress(OSError), filelock.FileLock(other / _LOCK, blocking=False):
            shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(_SUFFIX, f".{target.name}.", target.parent) as scratch,
        _removed_on_termination(scratch),
        filelock.FileLock(Path(scratch, _LOCK)),
    ):
        (draft := Path(scratch, "draft")).mkdir()
        yield draft
        draft.replace(target)


@contextlib.contextmanager
def _removed_on_termination(folder: str) -> Iterator[None]:
    """Removes `folder` before a signal ends the process. The user's own handlers are kept."""

    def terminate(number: int, frame: Any) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        main = threading.current_thread() is threading.main_thread()  # Others cannot set handlers.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if main and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, terminate))
        yield
