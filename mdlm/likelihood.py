"""A model's likelihood, or its bound, over any number of rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key
from tqdm import trange

from mdlm.data.rows import Batch
from mdlm.generation import LanguageModel
from mdlm.objectives.block import clean_pass
from mdlm.objectives.choose import build
from mdlm.objectives.masked import Masked
from mdlm.objectives.uniform import Uniform
from mdlm.sampling.denoiser import noise
from mdlm.sizes import round_up

Bound = Masked | Uniform | None  # None is the exact next-token likelihood.


def bound_of(model: LanguageModel) -> Bound:
    kind = {"mask": Masked, "uniform": Uniform}.get(noise(model.denoiser))
    return build(kind, model.config, model.tokenizer) if kind else None


def row_nats(
    model: Any,
    bound: Bound,
    rows: Batch,
    *,
    draws: int,
    batch_size: int,
    seed: int,
    scored: Bool[np.ndarray, "N L"] | None = None,
    progress: bool = False,
) -> Float[np.ndarray, "_ N"]:
    """Nats for each draw and row, of the targets or of the `scored` ones among them.

    A row's noise depends on the seed and its index alone. An exact likelihood is one draw.
    """
    count = len(rows.tokens)
    padding = [(0, round_up(count, batch_size) - count), (0, 0)]
    arrays = [np.pad(x, padding) for x in (*rows, rows.targets if scored is None else scored)]
    keys = jax.random.split(jax.random.key(seed), len(arrays[0]))
    results = []
    for start in trange(0, count, batch_size, unit="batch", disable=not progress, leave=False):
        part = slice(start, start + batch_size)
        *batch, counted = (x[part] for x in arrays)
        results.append(_nats(model, bound, Batch(*batch), counted, keys[part], draws))
    return np.concatenate(results, axis=1, dtype=np.float64)[:, :count]


@jax.jit(static_argnames=("bound", "draws"))
def _nats(
    model: Any,
    bound: Bound,
    batch: Batch,
    scored: Bool[Array, "B L"],
    keys: Key[Array, " B"],
    draws: int,
) -> Float[Array, "_ B"]:
    denoiser, next_token = clean_pass(model, batch)
    if bound is None:
        assert next_token is not None
        return next_token.sum(axis=1, where=scored)[None]
    return jax.lax.map(
        lambda draw: bound.bound(denoiser, batch, keys, draw, draws).sum(axis=1, where=scored),
        jnp.arange(draws),
    )
