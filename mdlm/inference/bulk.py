"""Writes results to a JSON Lines file batch by batch, so that an interrupted job can resume."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mdlm.core.errors import InputError, writing_to
from mdlm.core.paths import cache_folder, in_bucket, location
from mdlm.core.progress import say
from mdlm.core.writing import exclusive, is_stream, write_file
from mdlm.parallel import hosts


def _differs(stored: Any, now: Any) -> bool:
    """Returns whether a job's description changed, ignoring fields added since it began."""
    if isinstance(stored, dict) and isinstance(now, dict):
        return any(key not in now or _differs(value, now[key]) for key, value in stored.items())
    if isinstance(stored, list) and isinstance(now, list):
        return len(stored) != len(now) or any(map(_differs, stored, now))
    return stored != now


class Results(contextlib.AbstractContextManager):
    """A resumable results file.

    Until it is complete, `NAME.unfinished` stores `job`, which is everything that the results
    depend on, and any older file is kept as `NAME.unfinished.old`. A bucket does not support
    appends, so its file is written in the local cache and uploaded at the end.
    """

    def __init__(self, name: str, job: Mapping[str, Any], total: int) -> None:
        self._name, self._job, self._total = name, json.loads(json.dumps(job)), total
        self._path = Path(name) if is_stream(name) else Path(name).resolve()
        if in_bucket(name):
            self._path = cache_folder() / "results" / hashlib.sha256(name.encode()).hexdigest()[:24]
        self._marker = Path(f"{self._path}.unfinished")
        self._old = Path(f"{self._marker}.old")
        self._resumable = hosts.is_first() and not is_stream(name)
        self._held = contextlib.ExitStack()
        self._file: Any = None
        self.count, self.passes, self._kept_bytes = 0, 0, 0

    def __enter__(self) -> "Results":
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self._held)
            self.count, self.passes = hosts.from_first(self._take_up)
            on_failure.pop_all()
        return self

    def _take_up(self) -> tuple[int, int]:
        count, passes = 0, 0
        if self._resumable:
            self._lock()
        if not (self._marker.exists() and self._path.exists()):
            return count, passes
        with self._path.open("rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
            then = dict(json.loads(self._marker.read_bytes()))
            for line in file:
                if line.endswith(b"\n"):  # A killed job may leave a partial line.
                    passes += json.loads(line)["passes"]
                    count, self._kept_bytes = count + 1, self._kept_bytes + len(line)
        changed = [k for k, value in self._job.items() if count and _differs(then.get(k), value)]
        if changed or count > self._total:
            raise InputError(
                f"{self._name} has {count} results of an unfinished job, which differs in its "
                f"{' and '.join(changed or ['length'])}; finish that job, name another file, or "
                f"start anew by deleting {self._marker}"
            )
        return count, passes

    def _lock(self) -> None:
        path = self._path.with_name(f".{self._path.name}.lock")
        taken = InputError(f"another job is writing {self._name}; name another file")
        self._held.enter_context(exclusive(path, taken))
        self._held.callback(path.unlink, missing_ok=True)

    def add(self, results: Iterable[Mapping[str, Any]]) -> None:
        results = list(results)
        if hosts.is_first():
            file = self._file or self._open()
            with writing_to(self._path):
                file.write("".join(json.dumps(x, default=str) + "\n" for x in results).encode())
                file.flush()
        self.count += len(results)
        self.passes += sum(result["passes"] for result in results)

    def _open(self) -> Any:
        if self._resumable and self._path.exists() and not (self._kept_bytes or self._old.exists()):
            self._path.rename(self._old)
        self._file = self._held.enter_context(self._path.open("ab"))
        if self._resumable:
            self._file.truncate(self._kept_bytes)
            write_file(self._marker, json.dumps(self._job) + "\n")
        return self._file

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        with writing_to(self._path), self._held:  # Closing retries a failed write.
            if self._resumable and self.count == self._total:
                if in_bucket(self._name):
                    with self._path.open("rb") as file, location(self._name).open("wb") as target:
                        shutil.copyfileobj(file, target)
                    self._path.unlink()
                self._old.unlink(missing_ok=True)
                self._marker.unlink()
            elif self._resumable and self.count and kind is KeyboardInterrupt:
                note = f"{self.count} are in {self._name}. The same command resumes."
                say(note)
