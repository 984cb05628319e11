"""The Grain pipeline. Its position is the step number, so it needs no checkpoint of its own."""

from typing import Any

import grain

from mdlm.data.rows import Rows


def batches(
    examples: Rows, share: Any = slice(None), *, batch_size: int, seed: int, start: int
) -> grain.DatasetIterator:
    """Step s has examples [s B, (s + 1) B) of one endless order, shuffled anew each epoch.

    Reads only that `share` of each batch. Yields the examples' numbers, and their rows.
    """
    order = grain.MapDataset.range(examples.size).shuffle(seed).repeat().batch(batch_size)
    dataset = order.map(lambda rows: (rows[share], examples.batch(rows[share])))
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(dataset[start:].to_iter_dataset(options))
