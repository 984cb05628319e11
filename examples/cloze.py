"""BERT's objective: `--config.objective.name=examples/cloze.py:Cloze`."""

import dataclasses

import jax
import jax.numpy as jnp

from mdlm.objectives import Batch, Context, Noised, masked_nll, row_uniform
from mdlm.sampling import Denoiser


@dataclasses.dataclass
class Cloze:
    rate: float = 0.15  # The share of tokens to mask. `--config.objective.rate` sets it.

    def corrupt(self, key: jax.Array, batch: Batch, context: Context) -> Noised:
        masked = (row_uniform(key, batch.tokens.shape) < self.rate) & batch.targets
        return Noised(batch, masked, weight=jnp.ones(masked.shape))

    def loss(self, model: Denoiser, noised: Noised) -> tuple[jax.Array, jax.Array]:
        return masked_nll(model, noised).sum(), noised.masked.sum()
