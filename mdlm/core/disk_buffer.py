"""Buffers a one-shot iterator on disk so that it can be replayed."""

import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import TypeVar

from mdlm.core.errors import writing_to

Item = TypeVar("Item")


class DiskBuffer(Collection[Item]):
    def __init__(self, items: Iterable[Item]) -> None:
        self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        name = f"a temporary file in {tempfile.gettempdir()} (TMPDIR)"
        for item in items:
            with writing_to(name):
                pickle.dump(item, self._file)
            self._size += 1
        with writing_to(name):
            self._file.flush()

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Item]:
        offset = 0  # Each iterator keeps its own position in the file.
        for _ in range(self._size):
            self._file.seek(offset)
            item, offset = pickle.load(self._file), self._file.tell()
            yield item

    def __contains__(self, item: object) -> bool:
        return any(item == each for each in self)
