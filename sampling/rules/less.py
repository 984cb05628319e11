"""LESS: commits tokens whose prediction has stopped changing (arXiv 2606.16908)."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import rel_entr
from jaxtyping import Array, Bool, Float, Int

from ..rule import Prediction, Row, Rule, best, pick, ready_or_quota
from ..settings import setting
from ..top import top_k


class Top(NamedTuple):
    """A distribution truncated to its K most likely tokens, in descending order."""

    probs: Float[Array, "*W K"]
    ids: Int[Array, "*W K"]


class LessState(NamedTuple):
    top: Top  # From the previous pass.
    run: Int[Array, " W"]  # Consecutive passes with the same argmax, or 0 before the first pass.
    wait: Int[Array, ""]  # Consecutive steps that skipped the leftmost mask.


def drift(now: Top, before: Top) -> Float[Array, ""]:
    """Returns the Jensen-Shannon divergence over the union of the ids and a bucket for the rest."""
    same = now.ids[:, None] == before.ids[None, :]
    rest = [jnp.maximum(1 - top.probs.sum(keepdims=True), 0) for top in (now, before)]
    shared = jnp.where(same, before.probs[None, :], 0).sum(axis=1)
    dropped = jnp.where(same.any(axis=0), 0, before.probs)
    p = jnp.concatenate([now.probs, jnp.zeros_like(dropped), rest[0]])
    q = jnp.concatenate([shared, dropped, rest[1]])
    mean = jnp.maximum((p + q) / 2, 1e-30)  # Half of a tiny probability can underflow to 0.
    return (rel_entr(p, mean) + rel_entr(q, mean)).sum() / 2


class Less(Rule):
    """Commits masks whose prediction is confident and stable.

    A mask is eligible if max p >= threshold, its argmax equals that of the previous `patience`
    passes, and its `drift` since the previous pass is at most `max_drift`. The `block` form commits
    every eligible mask, or else the most confident quota. For the other form, see `frontier`.
    """

    presets: ClassVar = {
        "published": {"threshold": 0.75, "patience": 2, "max_drift": 0.04},  # Overrides the recipe.
        "frontier": {"form": "frontier"},
        # A raw-logit rule from a popular write-up. The authors' code has no such test.
        "logit": {"threshold": 0.0, "min_logit": 14.2, "patience": 2, "max_drift": 0.018},
    }
    block_span = 1

    form: str = setting("block", choices=["block", "frontier"])
    threshold: float = setting(0.75, low=0, high=1)
    patience: int = setting(2, low=0)
    max_drift: float = setting(0.04, low=0)
    drift_top_k: int = setting(8, low=1, static=True)
    min_logit: float | None = setting(None)
    lookahead: int = setting(16, low=0)
    max_wait: int = setting(2, low=0)

    def init(self, row: Row) -> LessState:
        shape = row.tokens.size, min(self.drift_top_k, row.is_stop.size)
        top = Top(jnp.zeros(shape), jnp.zeros(shape, jnp.int32))
        return LessState(top, run=jnp.zeros_like(row.tokens), wait=jnp.int32(0))

    def start(self, state: LessState, row: Row) -> LessState:
        return self.init(row)

    def commit(
        self, state: LessState, row: Row, prediction: Prediction
    ) -> tuple[Bool[Array, " W"], LessState]:
        top = Top(*top_k(prediction.probs, state.top.ids.shape[1]))
        argmax, top_prob = top.ids[:, 0], top.probs[:, 0]
        known = (state.run > 0) & ~row.changed  # A remasked token loses its history.
        run = jnp.where(known & (argmax == state.top.ids[:, 0]), state.run + 1, 1)
        moved = jnp.where(known, jax.vmap(drift)(top, state.top), 1.0)
        eligible = (top_prob >= self.threshold) & (run > self.patience) & (moved <= self.max_drift)
        if self.min_logit is not None:
            eligible &= pick(prediction.logits, argmax) > self.min_logit
        if self.form == "block":
            return ready_or_quota(eligible, row, prediction), LessState(top, run, state.wait)

        stop_threshold = jnp.maximum(0.55, 0.9 - 0.1 * (row.step + 1) / row.steps)
        eligible &= ~row.is_stop[argmax] | ((top_prob >= stop_threshold) & (moved <= 0.02))
        chosen, wait = self.frontier(state.wait, row, eligible & prediction.candidates, top_prob)
        return chosen, LessState(top, run, wait)

    def frontier(
        self,
        wait: Int[Array, ""],
        row: Row,
        eligible: Bool[Array, " W"],
        top_prob: Float[Array, " W"],
    ) -> tuple[Bool[Array, " W"], Int[Array, ""]]:
        """Selects the run of eligible masks that starts at the leftmost mask.

        If that mask is not eligible, selects the most confident eligible one within `lookahead`
        positions, on at most `max_wait` consecutive steps. Otherwise selects the leftmost anyway.
        """
        first = row.masked.argmax()
        run = row.masked & (jnp.cumsum(row.masked & ~eligible) == 0)
        near = eligible & (row.positions <= row.positions[first] + self.lookahead)
        looks_ahead = ~eligible[first] & (wait < self.max_wait) & near.any()
        chosen = jnp.where(looks_ahead, best(top_prob, near), run.at[first].set(True))
        return chosen, jnp.where(looks_ahead, wait + 1, 0)
