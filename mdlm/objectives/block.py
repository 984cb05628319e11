"""Block diffusion (BD3LM, arXiv 2503.09573), and the next-token loss that its clean pass allows."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mdlm.data.rows import Batch
from mdlm.objectives import Context, Objective
from mdlm.objectives.parts import cross_entropy
from mdlm.sampling import Query
from mdlm.sampling.denoiser import Routed, abilities


class Clean(NamedTuple):
    denoiser: Any  # Each noisy block sees the clean ones before it.
    next_token: Float[Array, "B L"] | None  # Each target's nats, if the pass is causal.


def clean_pass(model: Any, batch: Batch) -> Clean:
    """Rows are padded on the right. A full-sequence model needs no such pass."""
    if "blocks" not in abilities(model):
        return Clean(model, None)
    logits, cache = model.encode(Query.of(*map(jnp.asarray, batch[:2])), None)
    nats = None
    if "next_token" in abilities(model):
        first = jnp.broadcast_to(model.first_logits, logits[:, :1].shape)
        logits = jnp.concatenate([first, logits[:, :-1]], axis=1)
        nats = jnp.where(batch.targets, cross_entropy(logits, batch.tokens, model.mask_id), 0)
    return Clean(Routed.reading(model, cache), nats)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    """Any `diffusion` loss on all blocks at once, plus the next-token loss of a causal model.

    Both count the same targets. Without a diffusion loss, this is autoregressive training.
    """

    diffusion: Objective | None
    diffusion_weight: float = 1.0

    @property
    def needs_frozen(self) -> bool:
        return self.diffusion is not None and self.diffusion.needs_frozen

    def corrupt(
        self, key: PRNGKeyArray, batch: Batch, context: Context = Context()
    ) -> tuple[Batch, Any]:
        if self.diffusion is None:
            return batch, None
        if context.frozen is not None:
            context = context._replace(frozen=clean_pass(context.frozen, batch).denoiser)
        return batch, self.diffusion.corrupt(key, batch, context)

    def loss(
        self, model: Any, noised: tuple[Batch, Any]
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        batch, corrupted = noised
        denoiser, next_token = clean_pass(model, batch)
        total = jnp.float32(0) if next_token is None else next_token.sum()
        if self.diffusion is not None:
            total += self.diffusion_weight * self.diffusion.loss(denoiser, corrupted)[0]
        return total, jnp.sum(batch.targets, dtype=jnp.float32)
