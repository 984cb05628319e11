"""Runs the likelihood bound over any number of rows."""

import jax
import numpy as np
from jaxtyping import Float
from tqdm import trange

from mdlm.data.sources import Batch
from mdlm.objectives.masked import nll_bound
from mdlm.sampling import Denoiser


def row_bounds(
    model: Denoiser, rows: Batch, draws: int, batch_size: int, seed: int, progress: bool = False
) -> Float[np.ndarray, "draws N"]:
    """Nats for each draw and row. A row's masks depend on the seed and its index alone."""
    count = len(rows.tokens)
    padded = Batch(*(np.pad(x, [(0, -count % batch_size), (0, 0)]) for x in rows))
    keys = jax.random.split(jax.random.key(seed), len(padded.tokens))
    results = []
    for start in trange(0, count, batch_size, unit="batch", disable=not progress, leave=False):
        part = slice(start, start + batch_size)
        batch = Batch(*(x[part] for x in padded))
        results.append(np.asarray(nll_bound(model, batch, keys[part], draws), np.float64))
    return np.concatenate(results, axis=1)[:, :count]
