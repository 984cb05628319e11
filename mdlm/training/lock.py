"""Locks a run folder for one training job. The lock is freed even if that job is killed."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import tensorstore

from mdlm.core.errors import InputError
from mdlm.core.paths import Location, in_bucket
from mdlm.core.progress import say
from mdlm.core.writing import exclusive

RENEWAL_SECONDS = 10.0
_MISSED = 6  # A lease expires after this many missed renewals.


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[None]:
    taken = InputError(f"another job is training in {folder}; stop it, or name a new --workdir")
    if in_bucket(folder):
        with _leased(tensorstore.KvStore.open(f"{folder}/").result(), taken):
            yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder / ".lock", taken):
        yield


@contextlib.contextmanager
def _leased(store: Any, taken: InputError) -> Iterator[None]:
    """Holds a lease, renewed by conditional writes, since a bucket does not support locks."""
    found = store.read(".lock").result()
    generation = found.stamp.generation
    if found.state == "value":
        say(f"Waiting {RENEWAL_SECONDS * _MISSED:.0f} s for the last job's lease")
        for _ in range(_MISSED):
            time.sleep(RENEWAL_SECONDS)
            if store.read(".lock").result().stamp.generation != generation:
                raise taken

    def write(value: str | None) -> bool:
        nonlocal generation
        writing = store.write(".lock", value, if_equal=generation)
        written = writing.result(timeout=RENEWAL_SECONDS * (_MISSED - 2)).generation
        generation = written or generation
        return bool(written)

    def renew() -> None:
        with contextlib.suppress(ValueError, TimeoutError):  # The bucket is unreachable.
            while not (released := ended.wait(RENEWAL_SECONDS)) and write(uuid.uuid4().hex):
                pass
            if released:
                return
        say(f"error: this job has lost its lease, so maybe {taken}")
        os._exit(2)  # Exits at once, so that the job writes nothing more.

    if not write(uuid.uuid4().hex):
        raise taken
    ended, renewing = threading.Event(), threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        ended.set()
        renewing.join()
        write(None)
