"""The Grain input pipeline. The step number fixes its position, so it needs no checkpoint."""

from typing import Any

import grain

from mdlm.data.rows import Rows


def batches(
    examples: Rows, share: Any = slice(None), *, batch_size: int, seed: int, start: int
) -> grain.DatasetIterator:
    """Returns an iterator of (example indices, batch) that begins at step `start`.

    Step s gets examples [s B, (s + 1) B) of an endless sequence that is reshuffled each epoch. Only
    the rows of each batch that `share` selects are read.
    """
    endless = grain.MapDataset.range(examples.size).shuffle(seed).repeat()
    order = endless[: 2**53].batch(batch_size)  # Grain counts batches in floats, which overflows.
    dataset = order.map(lambda rows: (rows[share], examples.batch(rows[share])))
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(dataset[start:].to_iter_dataset(options))
