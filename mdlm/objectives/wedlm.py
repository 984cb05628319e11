"""WeDLM's noise (github.com/Tencent/WeDLM), for a model that is causal with its masks last."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.data.rows import Batch
from mdlm.objectives.base import Context
from mdlm.objectives.masked import Masked, Noised
from mdlm.objectives.parts import block_times, row_uniform, target_count
from mdlm.sampling import best


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wedlm(Masked):
    """Masks round(t n) of each block's n targets, and averages their losses with weights 1 / t.

    `Block` adds the next-token loss, so the total is twice the paper's mean of the two.
    """

    options: ClassVar[Any] = ("objective.prompt_dropout",)

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        require(config.model.reordering, "model.reordering", "true, as the :wedlm variant does")
        require(config.objective.schedule == "linear", "objective.schedule", "linear")
        require(config.objective.weighted, "objective.weighted", "true")

    def corrupt(self, key: PRNGKeyArray, batch: Batch, context: Context = Context()) -> Noised:
        (time_key, mask_key), shape = jax.random.split(key), batch.tokens.shape
        t = self.min_t + (self.max_t - self.min_t) * block_times(time_key, shape, self.block_size)
        parts = t, row_uniform(mask_key, shape), jnp.asarray(batch.targets)
        times, noise, targets = (x.reshape(-1, self.block_size) for x in parts)
        counts = jnp.round(times[:, 0] * targets.sum(axis=1)).astype(int)
        masked = jax.vmap(best)(noise, targets, counts).reshape(shape)
        # The step divides by the number of targets, and this leaves it a weighted mean.
        return Noised(batch, masked, target_count(batch) / jnp.maximum((masked / t).sum(), 1) / t)
