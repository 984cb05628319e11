"""Stores each finished batch of an evaluation, so that the same command can resume it."""

import hashlib
import json
from pathlib import Path
from typing import Any

from mdlm.core.writing import write_file
from mdlm.parallel import hosts


class Journal:
    """A JSON Lines file of finished batches, beside the report. With no path it stores nothing."""

    def __init__(self, path: Path | None = None) -> None:
        path = path if hosts.is_first() else None
        self._path, self._lines = path, []
        if path and path.exists():
            self._lines = path.read_text().split("\n")[:-1]  # Drops a killed job's partial line.
            write_file(path, "".join(line + "\n" for line in self._lines))

    def batches(self, job: Any) -> list[dict[str, Any]]:
        """Returns the stored batches of `job`, which holds all that their results depend on."""
        start = f'["{_key(job)}"'
        return [json.loads(line)[1] for line in self._lines if line.startswith(start)]

    def add(self, job: Any, batch: dict[str, Any]) -> None:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(json.dumps([_key(job), batch]) + "\n")

    def discard(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)


def _key(job: Any) -> str:
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()[:16]
