"""Writes metrics and samples as JSON Lines, and for TensorBoard."""

import json
import tempfile
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from mdlm.checkpoints.run_folder import LOGS
from mdlm.core.errors import writing_to
from mdlm.core.paths import Location, in_bucket
from mdlm.core.writing import write_file
from mdlm.inference.results import Generation
from mdlm.parallel import hosts

_UPLOAD_SECONDS = 60


class Logs:
    """A run's logs, resumed after step `start`. Later entries are dropped, as they get redone.

    A bucket does not support appends, so it receives copies of local files. Hosts other than the
    first write to a temporary folder that is discarded.
    """

    def __init__(self, folder: Location, start: int) -> None:
        self._bucket = folder if in_bucket(folder) else None
        self._scratch, self._uploaded = tempfile.TemporaryDirectory(), time.monotonic()
        direct = hosts.is_first() and not self._bucket
        # An absolute path, since tensorboardX reads a prefix such as `s3:` as a bucket.
        self._local = Path(folder if direct else self._scratch.name).resolve()
        self._metrics, self._samples, self._rounds = (self._local / name for name in LOGS)
        for name in LOGS:
            if hosts.is_first() and (folder / name).exists():
                whole_lines = (folder / name).read_text().split("\n")[:-1]
                kept = (line for line in whole_lines if json.loads(line)["step"] <= start)
                write_file(self._local / name, "".join(line + "\n" for line in kept))
        self._events = self._local / "tensorboard"
        self._events.mkdir(exist_ok=True)
        # A SummaryWriter's thread would die on a full disk and leave training blocked.
        with writing_to(self._events):
            self._board = EventsWriter(str(self._events / "events"))
        self._show(start + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        _append(self._metrics, {"step": step, **values})
        for name, value in values.items():
            self._show(step, summary=summary.scalar(name, value))
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self.flush()

    def samples(self, step: int, generations: Sequence[Generation]) -> None:
        for index, sample in enumerate(generations):
            _append(self._samples, {"step": step, "prompt": sample.prompt, "text": sample.text})
            # Indented, so that TensorBoard shows it as it is and not as Markdown.
            text = textwrap.indent(sample.text, "    ")
            self._show(step, summary=summary.text(f"sample/{index}", text))

    def round(self, step: int, row: Mapping[str, Any]) -> None:
        _append(self._rounds, {"step": step, **row})

    def flush(self) -> None:
        """Writes out the logs. It precedes each checkpoint, so a resumed run loses no line."""
        with writing_to(self._events):
            self._board.flush()
        if self._bucket:
            for path in filter(Path.is_file, self._local.rglob("*")):
                write_file(self._bucket / path.relative_to(self._local), path.read_bytes())
        self._uploaded = time.monotonic()

    def close(self) -> None:
        with self._scratch, writing_to(self._events):
            self._board.close()

    def _show(self, step: int, **content: Any) -> None:
        with writing_to(self._events):
            self._board.write_event(Event(step=step, wall_time=time.time(), **content))


def _append(path: Path, record: Mapping[str, Any]) -> None:
    with writing_to(path), path.open("a") as file:
        file.write(json.dumps(record) + "\n")
