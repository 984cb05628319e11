"""Anchored revocable decoding: our reading of the abstract of ASRD (arXiv 2606.16847).

The paper's equations and code were not available. Every formula and default here is ours.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..rule import Prediction, Probe, Row, Rule, Shown, pick
from ..settings import setting
from ..top import argmax
from .threshold import Threshold


class AsrdState(NamedTuple):
    anchor: Bool[Array, " W"]  # Covers the editable positions. Given tokens are always anchors.
    top: Int[Array, " W"]
    run: Int[Array, " W"]  # The consecutive passes on which the argmax was `top`.
    doubt: Float[Array, " W"]  # The latest entropy, divided by ln V.


class Asrd(Rule):
    """Verifies each written token on every step, until it becomes an anchor (a trusted token).

    A written token that is not an anchor is a candidate. Let `a` be the anchors' mean embedding and
    E[M] the mask's. A mask is fed to the model as (1 - g) E[M] + g a, where g = guidance * H / ln V
    and H is its entropy. A candidate's embedding e is fed as e + perturbation * |e| u / |u|, where
    u is the part of `a` orthogonal to e.

    The check computes a candidate's probability q given only the anchors. A candidate with q <
    verify_threshold is remasked, or becomes an anchor if it has been remasked `max_remasks` times.
    One that passes becomes an anchor once its argmax has held for `anchor_after` passes.

    With `withhold`, a step that remasks a token commits nothing. Otherwise that step commits tokens
    that were conditioned on the remasked one, and they lead the model to restore it.

    With `scope="window"`, the masks of later blocks are also guided and get shadow slots, which
    needs their logits on every step. With `scope="block"` they stay plain, as under a cache.
    """

    presets: ClassVar = {"pass": {"check": "pass"}}
    drafter: ClassVar = Threshold()

    check: str = setting("shadow", choices=["shadow", "pass", "off"])
    verify_threshold: float = setting(0.9, low=0, high=1)
    max_remasks: int = setting(2, low=0, high=1000)
    anchor_cache: bool = setting(True)  # If False, a stable argmax does not make an anchor.
    anchor_after: int = setting(4, low=1)
    guidance: float = setting(0.1, low=0, high=1)
    perturbation: float = setting(0.2, low=0)
    withhold: bool = setting(False)
    scope: str = setting("window", choices=["window", "block"])

    @property
    def block_span(self) -> int:
        return int(self.scope == "block")

    def in_scope(self, row: Row) -> Bool[Array, " W"]:
        return row.block if self.scope == "block" else row.editable

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"embeddings", "shadows"} if self.check == "shadow" else {"embeddings"})

    @property
    def extra_steps(self) -> Int[ArrayLike, ""]:
        return 2 * self.max_remasks + 1

    @property
    def withholds(self) -> Bool[ArrayLike, ""]:
        return self.withhold

    def init(self, row: Row) -> AsrdState:
        zeros = jnp.zeros_like(row.tokens)
        # Unanchored, it would all fail the check.
        draft = row.editable & (row.tokens != row.mask_id)
        return AsrdState(draft, zeros, zeros, jnp.zeros(zeros.shape))

    def start(self, state: AsrdState, row: Row) -> AsrdState:
        return self.init(row) if self.scope == "block" else state

    def anchored(self, state: AsrdState, row: Row) -> Bool[Array, " W"]:
        """Returns the anchors, finished blocks included. Another rule may revoke an anchor."""
        return row.written & ((state.anchor & ~row.changed) | ~row.block)

    def feed(self, state: AsrdState, row: Row, shown: Shown) -> Shown:
        assert shown.table is not None
        anchored = self.anchored(state, row)
        anchors = jnp.concatenate([row.givens, jnp.where(anchored, row.tokens, -1)])
        count = (anchors >= 0).sum()
        a = ((anchors >= 0) @ shown.table[anchors] / jnp.maximum(count, 1))[None]
        e = shown.table[shown.tokens]
        guided = self.guidance * state.doubt[:, None] * (a - e)

        length = jnp.linalg.norm(e, axis=-1, keepdims=True)
        u = a - (a * e).sum(axis=-1, keepdims=True) / jnp.maximum(length**2, 1e-12) * e
        u_length = jnp.linalg.norm(u, axis=-1, keepdims=True)
        turns = (row.written & ~anchored)[:, None] & (jnp.minimum(length, u_length) >= 1e-6)
        perturbed = jnp.where(turns, self.perturbation * length * u / u_length, 0)

        masked = self.in_scope(row) & (shown.tokens == row.mask_id) & (count > 0)
        shift = jnp.where(masked[:, None], guided, perturbed)
        return shown._replace(shift=shift if shown.shift is None else shown.shift + shift)

    def query(self, state: AsrdState, row: Row) -> Probe | None:
        unanchored = self.in_scope(row) & ~self.anchored(state, row)
        needed = (unanchored & row.written).any()
        return None if self.check == "off" else Probe(unanchored, unanchored, needed)

    def revise(
        self,
        state: AsrdState,
        row: Row,
        prediction: Prediction,
        committed: Bool[Array, " W"],
        answer: Prediction | None,
    ) -> tuple[Int[Array, " W"], AsrdState]:
        anchored = self.anchored(state, row)
        candidate = row.written & ~anchored
        if answer is None:
            checked, passes = row.tokens, candidate
        else:
            checked = answer.proposal
            passes = jnp.exp(pick(answer.log_probs, row.tokens)) >= self.verify_threshold
        top = jnp.where(candidate, checked, argmax(prediction.log_probs))
        run = jnp.where((top == state.top) & ~row.changed, state.run + 1, 1)
        entropy = jnp.where(candidate, (answer or prediction).entropy, prediction.entropy)
        vocabulary = jnp.maximum(jnp.isfinite(prediction.log_probs[0]).sum(), 2)

        spent = row.changes >= self.max_remasks
        stable = self.anchor_cache & (run >= self.anchor_after)
        anchored |= candidate & jnp.where(passes, stable, spent)
        state = AsrdState(anchored, top, run, entropy / jnp.log(vocabulary))
        return row.remasking(candidate & ~passes & ~spent), state

    def settled(self, state: AsrdState, row: Row, changed: Bool[Array, ""]) -> Bool[Array, ""]:
        return row.quiet(changed) | (self.check == "off")
