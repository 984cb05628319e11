"""The sources of drafts for the causal loop: a drafter, n-gram lookup, and the model itself."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .denoiser import DraftingDenoiser, NextTokenDenoiser, abilities
from .draw import log_probabilities
from .ngrams import Match, longest_match
from .requests import Requests
from .rows import Rows, run, take
from .rules.lookup import Lookup
from .rules.speculative import Speculative
from .sampler import Sampler
from .top import lazy_where


class Drafting(NamedTuple):
    """Drafts the tokens after the lead, with the noise that will draw their final tokens."""

    denoiser: NextTokenDenoiser
    sampler: Sampler
    banned: Bool[Array, " V"]

    @property
    def length(self) -> int:
        """How many tokens a round drafts."""
        rule, denoiser = self.sampler.committer, cast(DraftingDenoiser, self.denoiser)
        if not isinstance(rule, Speculative):
            return rule.draft_length if isinstance(rule, Lookup) else 0
        own = "drafter" in abilities(denoiser)
        most = denoiser.drafts.length if own else denoiser.block_size - 1
        return min(rule.draft_length or most, most)

    def __call__(self, rows: Rows) -> tuple[Rows, Int[Array, "B n"]]:
        """Returns the rows, charged for any pass of the whole model, and the drafts."""
        if isinstance(self.sampler.committer, Lookup):
            return rows, self._in_turn(rows, lambda _, at, previous, match: match.token, None)
        if "drafter" in abilities(self.denoiser):
            return rows, self._by_drafter(rows)
        at = run(rows.finished - 1, self.denoiser.block_size)
        query, drafted = rows.query(at)._replace(cache=rows.cache), slice(1, 1 + self.length)
        logits = self.denoiser(query, at.shape[1])[:, drafted]
        log_probs = jax.vmap(log_probabilities, (0, None))(logits, self.banned)
        return rows.charged(query), jax.vmap(self._drawn)(rows.requests, at[:, drafted], log_probs)

    def _by_drafter(self, rows: Rows) -> Int[Array, "B n"]:
        drafts = cast(DraftingDenoiser, self.denoiser).drafts
        lead = rows.query(rows.finished[:, None] - 1)._replace(cache=rows.cache)
        hidden = drafts.hidden_states(lead)[:, :, : self.length]
        each = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), (hidden, drafts.unembed(hidden)))

        def choose(slot: Any, at: Array, previous: Array, match: Match) -> Int[Array, " B"]:
            inputs = jax.tree.map(lambda x: x[:, None], (*slot, previous, match))
            ids, logits = drafts.predict(*inputs)
            return jax.vmap(self._chosen)(rows.requests, at, ids[:, 0], logits[:, 0, 0])

        return self._in_turn(rows, choose, each)

    def _in_turn(self, rows: Rows, choose: Callable[..., Array], each: Any) -> Int[Array, "B n"]:
        """Drafts left to right, so that each draft can depend on those before it."""

        def add(carry: tuple[Array, Array], slot: Any) -> tuple[Any, Int[Array, " B"]]:
            tokens, at = carry
            previous = take(tokens, at[:, None] - 1, 0)[:, 0]
            token = choose(slot, at, previous, jax.vmap(longest_match)(tokens, at))
            return (tokens.at[jnp.arange(len(at)), at].set(token, mode="drop"), at + 1), token

        return jax.lax.scan(add, (rows.tokens, rows.finished), each, self.length)[1].T

    def _chosen(
        self,
        request: Requests,
        at: Int[Array, ""],
        ids: Int[Array, " C"],
        logits: Float[Array, " C"],
    ) -> Int[Array, ""]:
        logits = jnp.where(self.banned[ids], -jnp.inf, logits)

        def sampled() -> Int[Array, ""]:  # The noise belongs to token ids, not to candidates.
            whole = jnp.full(self.banned.shape, -jnp.inf).at[ids].max(logits)
            return self._drawn(request, at[None], whole[None])[0]

        warm = self.sampler.overridden(request.settings).draw.temperature > 0
        return lazy_where(warm, sampled, lambda: ids[logits.argmax()])

    def _drawn(
        self, request: Requests, at: Int[Array, " n"], log_probs: Float[Array, "n V"]
    ) -> Int[Array, " n"]:
        return self.sampler.overridden(request.settings).draw.sample(request.keys_at(at), log_probs)
