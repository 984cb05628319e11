"""The loss of a drafter, after DSpark (github.com/deepseek-ai/DeepSpec)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.core.errors import InputError
from mdlm.data.rows import Batch
from mdlm.model.logits import Logits
from mdlm.model.transformer import Transformer
from mdlm.objectives.base import Configurable, Context
from mdlm.objectives.parts import all_but, log_probs_of, row_uniform
from mdlm.sampling import Denoiser, Query
from mdlm.sampling.ngrams import Match, longest_match
from mdlm.sampling.rows import run, take


class Leads(NamedTuple):
    batch: Batch
    first: Int[Array, " B"]  # The position of each row's first lead.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drafting(Configurable):
    """Trains the drafts that follow a run of consecutive leads in each row.

    Draft k, from 0, has the weight exp(-k / `draft_decay`). Its loss mixes the cross-entropy of the
    row's token with the L1 distance from the target's distribution. As the leads are consecutive,
    all drafts of one position share that distribution, which takes the whole vocabulary to compute.
    """

    leads: int = 128
    draft_decay: float = 4.0
    l1_weight: float = 0.9
    needs_frozen: ClassVar[bool] = False
    noise: ClassVar = "none"
    options: ClassVar = ("drafter.layers",)

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        model, own = config.model, config.drafter
        require(config.init, "init", "the autoregressive model to draft for")
        require(own.layers, "drafter.layers", "1 or more")
        require(own.slots > (not own.shift), "drafter.slots", f"{2 - own.shift} or more")
        require(
            config.objective.next_token, "objective.next_token", "true, as the target is causal"
        )
        require(config.objective.l1_weight <= 1, "objective.l1_weight", "1 or less")
        for field in ("leads", "draft_decay"):
            require(config.objective[field], f"objective.{field}", "more than 0")
        for field in ("lora_rank", "dropout", "decoder_layers"):
            require(not model[field], f"model.{field}", "0, since the target is frozen")
        layers = all(type(x) is int and 0 <= x < model.layers for x in own.features)
        require(layers, "drafter.features", f"layers of the target, as in (0,{model.layers - 1})")
        heads = own.heads or model.heads
        groups = own.kv_heads or model.kv_heads or heads
        require(heads % groups == 0, "drafter.kv_heads", f"a divisor of {heads}")
        width = own.head_width or model.head_width or model.width // heads
        require(width and width % 2 == 0, "drafter.head_width", "an even number")

    def corrupt(self, key: PRNGKeyArray, batch: Batch, context: Context = Context()) -> Leads:
        """Places the run at random. One that would reach past the targets is moved inside them."""
        targets = jnp.asarray(batch.targets)
        count, first = self._count(batch), targets.argmax(axis=1)
        last = targets.shape[1] - 1 - targets[:, ::-1].argmax(axis=1)
        drawn = row_uniform(key, (len(targets), 1))[:, 0] * (last - first + count - 1)
        start = jnp.minimum(first - count + 1 + drawn.astype(int), last - count)
        return Leads(batch, jnp.maximum(start, first))

    def _count(self, batch: Batch) -> int:
        return min(self.leads, batch.tokens.shape[1] - 1)

    def loss(self, model: Denoiser, noised: Leads) -> tuple[Float[Array, ""], Float[Array, ""]]:
        batch, drafts = noised.batch, cast(Transformer, model).drafts
        query, at = batch.query(batch.tokens), run(noised.first, self._count(batch))
        target, cache = Logits.encoded(model, query)
        starts = take(jax.lax.cummax(query.positions * query.starts, axis=1), at, 0)
        leads = Query(take(query.tokens, at, 0), at, jnp.ones_like(at, bool), cache=cache)
        by_lead = drafts.hidden_states(leads, starts)
        # Below, entry [i, k] is draft k of the lead i - k, which predicts position at[i] + 1.
        ahead = jnp.arange(drafts.length)[None, None]
        hidden = jnp.stack([jnp.roll(by_lead[:, :, k], k, 1) for k in range(drafts.length)], axis=2)
        scored = take(batch.targets & ~query.starts, at + 1, False)[..., None]
        scored &= at[..., None] - ahead >= jnp.maximum(starts, at[:, :1])[..., None]
        weights = scored * jnp.exp(-ahead / self.draft_decay)

        def score(hidden: Array, theirs: Array, previous: Array, match: Match, true: Array) -> Any:
            ids, logits = drafts.predict(hidden, drafts.unembed(hidden), previous, match)
            log_p = log_probs_of(theirs, all_but((model.mask_id,), theirs.shape[2]))
            p = jnp.exp(jnp.take_along_axis(log_p, ids, axis=2))[:, :, None]
            log_q = jax.nn.log_softmax(logits)
            # A token that is no candidate has no cross-entropy, and its p is all in the distance.
            nll = -log_q.sum(axis=-1, where=(ids == true[..., None])[:, :, None])
            distance = 2 - 2 * jnp.minimum(jnp.exp(log_q), p).sum(axis=-1)
            return (1 - self.l1_weight) * nll + self.l1_weight * distance

        states = jnp.take_along_axis(target.hidden, at[..., None], axis=1, mode="clip")
        match = jax.vmap(jax.vmap(longest_match, (None, 0)))(query.tokens, at + 1)
        lazy = Logits(hidden, lambda x: x, -(-target.chunk // drafts.length))
        true = take(query.tokens, at + 1, -1)
        losses = lazy.map(score, target._replace(hidden=states), leads.tokens, match, true)
        return (weights * losses).sum(), weights.sum()


def check_target(config: ConfigDict, name: str) -> None:
    if not config.objective.next_token:
        raise InputError(
            f"{name} does not predict the next token, so it cannot verify drafts; "
            "name an autoregressive model as the target"
        )
