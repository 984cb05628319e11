"""Prompt dropout, which trains the unconditional branch of classifier-free guidance."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mdlm.data.rows import Batch
from mdlm.objectives.base import Context, Objective
from mdlm.objectives.parts import row_uniform
from mdlm.sampling.denoiser import Denoiser


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptDropout:
    """Masks the prompt in a fraction `rate` of the rows, except for `kept` tokens such as BOS."""

    objective: Objective
    rate: float
    mask_id: int
    kept: tuple[int, ...]

    @property
    def needs_frozen(self) -> bool:
        return self.objective.needs_frozen

    def corrupt(self, key: PRNGKeyArray, batch: Batch, context: Context = Context()) -> Any:
        dropped = (
            row_uniform(jax.random.fold_in(key, 2**31 - 1), (len(batch.tokens), 1)) < self.rate
        )
        prompt = batch.present & ~batch.targets & ~jnp.isin(batch.tokens, jnp.array(self.kept, int))
        tokens: Any = jnp.where(dropped & prompt, self.mask_id, batch.tokens)
        return self.objective.corrupt(key, batch._replace(tokens=tokens), context)

    def loss(self, model: Denoiser, noised: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        return self.objective.loss(model, noised)
