"""Stores one long token sequence in fixed-size files, which are read by memory mapping."""

from pathlib import Path

import numpy as np

from mdlm.data.tokenizers import Ids

TOKENS_A_SHARD = 2**28


def _file(folder: Path, number: int) -> Path:
    return folder / f"tokens-{number:05}.bin"


class Shards:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder, self._dtype = folder, np.min_scalar_type(vocab_size)
        self.size = 0

    def append(self, ids: Ids) -> None:
        while len(ids):
            number, used = divmod(self.size, TOKENS_A_SHARD)
            part, ids = np.split(ids, [TOKENS_A_SHARD - used])
            with _file(self._folder, number).open("ab") as file:
                file.write(part.astype(self._dtype).tobytes())
            self.size += len(part)

    def read(self, start: int, stop: int) -> Ids:
        """Returns tokens [start, stop). Files are unmapped after use, to free their pages."""
        parts = [np.zeros(0, np.int32)]
        while start < stop:
            number, at = divmod(start, TOKENS_A_SHARD)
            count, offset = min(stop - start, TOKENS_A_SHARD - at), at * self._dtype.itemsize
            parts.append(np.memmap(_file(self._folder, number), self._dtype, "r", offset, count))
            start += count
        return np.concatenate(parts, dtype=np.int32)
