"""Writes metrics and samples as JSON Lines, and for TensorBoard."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from mdlm.data.files import write_file
from mdlm.decoding import Generation
from mdlm.training.run_folder import LOGS


class Logs:
    """Continues after step `start`. What an earlier job logged beyond it is about to be redone."""

    def __init__(self, folder: Path, start: int) -> None:
        self._metrics, self._samples, self._rounds = paths = [folder / name for name in LOGS]
        for path in paths:
            if path.exists():
                whole_lines = path.read_text().split("\n")[:-1]
                kept = (line for line in whole_lines if json.loads(line)["step"] <= start)
                write_file(path, "".join(line + "\n" for line in kept))
        # An absolute path, since tensorboardX reads a prefix such as `s3:` as a bucket.
        self._board = SummaryWriter(str(folder.resolve() / "tensorboard"), purge_step=start + 1)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        _append(self._metrics, {"step": step, **values})
        for name, value in values.items():
            self._board.add_scalar(name, value, step)

    def samples(self, step: int, generations: Sequence[Generation]) -> None:
        for index, sample in enumerate(generations):
            _append(self._samples, {"step": step, "prompt": sample.prompt, "text": sample.text})
            # Indented, so that TensorBoard shows it as it is and not as Markdown.
            self._board.add_text(f"sample/{index}", textwrap.indent(sample.text, "    "), step)

    def round(self, step: int, row: Mapping[str, Any]) -> None:
        _append(self._rounds, {"step": step, **row})

    def close(self) -> None:
        self._board.close()


def _append(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")
