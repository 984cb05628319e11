"""Block diffusion (BD3LM, arXiv 2503.09573), with an optional next-token loss on the clean text."""

import dataclasses
from functools import partial
from typing import Any, ClassVar, NamedTuple, cast

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.data.rows import Batch
from mdlm.model.logits import Logits
from mdlm.objectives.base import Configurable, Context, Objective
from mdlm.objectives.parts import cross_entropy, target_count
from mdlm.sampling import Cache, Query
from mdlm.sampling.denoiser import Denoiser, NextTokenDenoiser, Wrapper, abilities


@dataclasses.dataclass(frozen=True)
class _WithCache(Wrapper):
    cache: Cache

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        return self.denoiser(query._replace(cache=self.cache), last)

    def deferred(self, query: Query) -> Logits:
        return Logits.of(self.denoiser, query._replace(cache=self.cache))


class CleanPass(NamedTuple):
    denoiser: Denoiser  # Lets each noisy block attend to the clean blocks before it.
    next_logits: Logits | None  # Autoregressive logits for each position's token, if causal.

    def next_token_nats(self, batch: Batch) -> Float[Array, "B L"]:
        assert self.next_logits is not None
        score = partial(cross_entropy, mask_id=self.denoiser.mask_id)
        return jnp.where(batch.targets, self.next_logits.map(score, batch.tokens), 0)


def clean_pass(model: Denoiser, batch: Batch) -> CleanPass:
    """Encodes the clean, right-padded rows into a cache. Skips this for a full-sequence model."""
    if "blocks" not in abilities(model):
        return CleanPass(model, None)
    query = batch.query(batch.tokens)
    logits, cache = Logits.encoded(model, query)
    if "next_token" not in abilities(model):
        return CleanPass(_WithCache(model, cache), None)

    def head(parts: tuple[Float[Array, "B n D"], Bool[Array, "B n"]]) -> Float[Array, "B n V"]:
        before, starts = parts
        first = cast(NextTokenDenoiser, model).first_logits
        return jnp.where(starts[..., None], first[None, None], logits.head(before))

    parts = jnp.roll(logits.hidden, 1, axis=1), query.starts
    return CleanPass(_WithCache(model, cache), Logits(parts, head, logits.chunk))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    """Applies a `diffusion` loss to all blocks at once, plus a causal model's next-token loss.

    Both losses count the same targets. Without a diffusion loss, this is autoregressive training.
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
        self, model: Denoiser, noised: tuple[Batch, Any]
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        batch, corrupted = noised
        clean = clean_pass(model, batch)
        total = jnp.float32(0) if clean.next_logits is None else clean.next_token_nats(batch).sum()
        if self.diffusion is not None:
            total += self.diffusion_weight * self.diffusion.loss(clean.denoiser, corrupted)[0]
        return total, target_count(batch)


class NextToken(Block, Configurable):
    """Autoregressive training."""

    noise: ClassVar = "none"
    options: ClassVar = ("objective.prompt_dropout",)

    @classmethod
    def settings(cls, config: ConfigDict) -> dict[str, Any]:
        return {"diffusion": None}

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        require(config.objective.next_token, "objective.next_token", "true, the only loss of `ar`")
        fix = "0, as `ar` has no noisy pass"
        require(not config.model.decoder_layers, "model.decoder_layers", fix)
