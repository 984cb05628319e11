"""Constrained decoding with a finite automaton (after DINGO, arXiv 2505.23061).

The automaton has Q states, of which state 1 is the start, and reads C classes of tokens. P is the
number of positions in a row.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .draw import Draw, categorical
from .rule import Prediction, Row
from .settings import setting

_NEVER, _FLOOR = -1e30, -1e4  # The log-weight of a forbidden token, and the floor for any other.


class Transitions(NamedTuple):
    """An automaton over tokens. State 0 is dead, and is where a forbidden token leads."""

    moves: Int[ArrayLike, "*B Q C"]
    classes: Int[ArrayLike, "*B V"]
    spaced: Bool[ArrayLike, "*B V"]  # Whether a token begins with a space.


class Span(NamedTuple):
    """How the automaton applies to one row."""

    begin: Int[ArrayLike, "*B"]  # The position at which the match begins.
    ahead: Bool[ArrayLike, "*B _ Q"]  # Whether the row can match from a position and state on.
    lent: Bool[ArrayLike, "*B P"]  # The masks whose token must supply a space of the prompt.


class Constraint(Draw):
    """Proposes the most likely matching sequence, or samples from p conditioned on a match.

    Let w_i(v) be the tempered ln p of token v at mask i. A backward pass computes
    B_i(q) = max_v [w_i(v) + B_(i+1)(move(q, v))], with logsumexp in place of max when sampling.
    Later blocks only have to remain satisfiable. All proposals lie on one path through the
    automaton, so a match stays possible whichever of them are committed or remasked. The rule's
    state is the automaton's state at the start of the window.
    """

    other_loops = ("causal",)

    # The span comes with each row's request, and so does the automaton if the rows' differ.
    automaton: Any = setting(())
    span: Any = setting(())

    def after(self, state: Int[Array, ""], token: Int[Array, ""]) -> Int[Array, ""]:
        """Returns the automaton's state once it has read `token`."""
        moves, classes, _ = map(jnp.asarray, self.automaton)
        return moves[state, classes[token]]

    def allowed(self, state: Int[Array, ""], position: Int[Array, ""]) -> Bool[Array, " V"]:
        """Marks the tokens at `position` after which the row can still match."""
        moves, classes, _ = map(jnp.asarray, self.automaton)
        return self.span.ahead.at[position + 1].get(mode="clip")[moves[state]][classes]

    def init(self, row: Row) -> Int[Array, ""]:
        def read(position: Int[Array, ""], state: Int[Array, ""]) -> Int[Array, ""]:
            return self.after(state, row.whole[position])

        return jax.lax.fori_loop(self.span.begin, row.places[0], read, jnp.int32(1))

    def propose(self, state: Int[Array, ""], row: Row, prediction: Prediction) -> Prediction:
        path = jax.lax.cond(
            self.temperature > 0,
            lambda: self.path(
                state, row, self.scaled(prediction.log_probs, self.temperature), True
            ),
            lambda: self.path(state, row, prediction.log_probs, False),
        )
        return prediction._replace(proposal=path)

    def path(
        self, start: Int[Array, ""], row: Row, logits: Float[Array, "W V"], draws: bool
    ) -> Int[Array, " W"]:
        (moves, classes, spaced), span = map(jnp.asarray, self.automaton), self.span
        reached = jnp.where(row.filling, row.editable, row.masked | row.written)
        end = jnp.max(row.places + 1, where=reached, initial=0)
        present = row.editable | (row.givens[-row.tokens.size :] >= 0)
        read = present & (row.places >= span.begin) & (row.places < end)

        free = ~row.banned[None] & (spaced[None] | ~span.lent[row.places, None])
        own = jnp.arange(row.banned.size)[None] == row.tokens[:, None]
        masks = (row.editable & (row.tokens == row.mask_id))[:, None]
        weights = jnp.where(masks, jnp.maximum(logits, _FLOOR), 0)
        weights = jnp.where(jnp.where(masks, free, own), weights, _NEVER)

        count = moves.shape[1]
        by_class = jnp.maximum(jax.ops.segment_max(weights.T, classes, count), _NEVER)
        if draws:
            shares = jnp.exp(weights.T - by_class[classes])
            by_class += jnp.log(jax.ops.segment_sum(shares, classes, count))
        combine = jax.nn.logsumexp if draws else jnp.max

        def backwards(later: Float[Array, " Q"], each: Any) -> tuple[Array, Array]:
            weight, reads = each
            value = combine(weight[None] + later[moves], axis=1)
            value = jnp.maximum(
                value - value.max(), _NEVER
            )  # Normalised, or float32 would lose the small values.
            return jnp.where(reads, value, later), later

        def forwards(state: Int[Array, ""], each: Any) -> tuple[Array, Array]:
            weight, later, reads, key = each
            score = (weight + later[moves[state]][classes])[None]
            token = (categorical(key[None], self.truncated(score)) if draws else score.argmax(1))[0]
            return jnp.where(reads, self.after(state, token), state), token

        last = jnp.where(span.ahead[end], 0, _NEVER)
        _, values = jax.lax.scan(backwards, last, (by_class.T, read), reverse=True)
        return jax.lax.scan(forwards, start, (weights, values, read, row.keys()))[1]
