"""Where a row ends: at a stop token, or at a stop string however it is split into tokens."""

from collections.abc import Collection, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from .rule import Prediction, Row, Rule
from .settings import setting


class Stops(NamedTuple):
    """An automaton over tokens. It starts in state 0, and its last state means stopped."""

    is_stop: Bool[Array, " V"]
    transitions: Int[Array, "Q V"]

    @classmethod
    def build(
        cls,
        vocab_size: int,
        ids: Collection[int] = (),
        strings: Collection[bytes] = (),
        pieces: Sequence[bytes] = (),
    ) -> "Stops":
        """Stops at any of `ids` or `strings`. Strings need `pieces`, the bytes of every token."""
        by_byte = _byte_automaton(strings)
        stopped = len(by_byte) - 1
        transitions = np.tile(np.arange(stopped + 1)[:, None], (1, vocab_size))
        for token, piece in enumerate(pieces):
            for byte in piece:
                transitions[:, token] = by_byte[transitions[:, token], byte]
        is_stop = np.isin(np.arange(vocab_size), list(ids))
        transitions[:, is_stop] = stopped
        return cls(jnp.asarray(is_stop), jnp.asarray(transitions, jnp.int32))

    @property
    def stopped(self) -> int:
        return len(self.transitions) - 1

    def states(
        self, tokens: Int[Array, " W"], readable: Bool[Array, " W"], start: Int[ArrayLike, ""] = 0
    ) -> Int[Array, " W"]:
        """The state after the `readable` tokens up to each position, that one included."""
        if self.stopped == 1:  # No string of several bytes, so nothing to remember.
            return jnp.minimum(start + jnp.cumsum(readable * self.transitions[0, tokens]), 1)
        stay = jnp.arange(len(self.transitions))[None]
        moves = jnp.where(readable[:, None], self.transitions.T[tokens], stay)
        paths = jax.lax.associative_scan(lambda a, b: jnp.take_along_axis(b, a, axis=-1), moves)
        return paths[:, start]

    def reached(
        self, tokens: Int[Array, " W"], readable: Bool[Array, " W"], start: Int[ArrayLike, ""] = 0
    ) -> Bool[Array, " W"]:
        return self.states(tokens, readable, start) == self.stopped


def _byte_automaton(strings: Collection[bytes]) -> Int[np.ndarray, "Q 256"]:
    """A state is the longest start of a stop string with which the text ends."""
    prefixes = sorted({b""} | {string[:i] for string in strings for i in range(len(string))})
    states = {prefix: state for state, prefix in enumerate(prefixes)}
    table = np.full((len(states) + 1, 256), len(states))
    for prefix, state in states.items():
        for byte in range(256):
            text = prefix + bytes([byte])
            if not text.endswith(tuple(strings)):
                suffixes = (text[i:] for i in range(len(text) + 1))
                table[state, byte] = next(states[s] for s in suffixes if s in states)
    return table


class StopLast(Rule):
    """Holds a stop token back while a mask lies before it, except on a block's last step.

    The fill after an answer is often a model's surest guess. Committed first, it spreads leftwards
    and crowds the answer out.
    """

    noise: ClassVar = None
    alters_probabilities: ClassVar = False
    block_span = 1

    stop_last: bool = setting(False)

    def propose(self, state: None, row: Row, prediction: Prediction) -> Prediction:
        early = row.is_stop[prediction.proposal] & (jnp.cumsum(row.masked) > 1)
        held = self.stop_last & early & ~row.last_step
        return prediction._replace(candidates=prediction.candidates & ~held)
