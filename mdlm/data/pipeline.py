"""The Grain pipeline. Its position is the step number, so it needs no checkpoint of its own."""

import grain

from mdlm.data.rows import Rows


def batches(examples: Rows, *, batch_size: int, seed: int, start: int) -> grain.DatasetIterator:
    """Step s reads examples [s B, (s + 1) B) of one endless order, shuffled anew each epoch.

    Yields their numbers, and the batch.
    """
    order = grain.MapDataset.range(examples.size).shuffle(seed).repeat().batch(batch_size)
    dataset = order.map(lambda rows: (rows, examples.batch(rows)))
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(dataset[start:].to_iter_dataset(options))
