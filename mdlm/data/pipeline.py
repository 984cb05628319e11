"""The Grain pipeline. Its position is the step number, so it needs no checkpoint of its own."""

import grain
import numpy as np
from jaxtyping import Integer

from mdlm.data.sources import Batch


def batches(
    rows: Integer[np.ndarray, "N L"], *, batch_size: int, prompt_length: int, seed: int, start: int
) -> grain.DatasetIterator:
    """Step s reads examples [s B, (s + 1) B) of one endless order, shuffled anew each epoch."""
    order = grain.MapDataset.range(len(rows)).shuffle(seed).repeat().batch(batch_size)
    dataset = order.map(lambda indices: Batch.of(rows[indices], prompt_length))
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)
    return iter(dataset[start:].to_iter_dataset(options))
