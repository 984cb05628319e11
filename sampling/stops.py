"""Stopping criteria: stop tokens, and stop strings however they are split into tokens."""

from collections.abc import Collection, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from .requests import Requests
from .rule import Prediction, Row, Rule
from .settings import setting


class Stops(NamedTuple):
    """An automaton over tokens that detects where a row ends. Create one with `Stops.build`.

    It starts in state 0, and its last state means that the row has stopped.
    """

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
        """Builds the automaton. Without `ids` or `strings`, it never stops a row.

        Args:
            vocab_size: The number of tokens.
            ids: The stop tokens.
            strings: The stop strings, as bytes.
            pieces: The bytes of every token, by id. Only `strings` needs them.

        >>> import jax.numpy as jnp
        >>> stops = Stops.build(3, strings=[b"ab"], pieces=[b"a", b"b", b"c"])
        >>> stops.reached(jnp.array([2, 0, 1, 2]), jnp.ones(4, bool)).tolist()
        [False, False, True, True]
        """
        by_byte = _byte_automaton(strings)
        stopped = len(by_byte) - 1
        transitions = np.tile(np.arange(stopped + 1)[:, None], (1, vocab_size))
        for token, piece in enumerate(pieces):
            for byte in piece:
                transitions[:, token] = by_byte[transitions[:, token], byte]
        is_stop = np.isin(np.arange(vocab_size), list(ids))
        transitions[:, is_stop] = stopped
        return cls(jnp.asarray(is_stop), jnp.asarray(transitions, jnp.int32))

    def of_row(self, request: Requests) -> "Stops":
        """Returns the row's own stops if it has any, and otherwise these."""
        return request.settings.get("stops", self)

    def padded(self, states: int) -> "Stops":
        """Returns an equivalent automaton with that many states, so that several can be stacked."""
        table = np.pad(self.transitions, [(0, states - 1 - self.stopped), (0, 0)], "edge")
        return Stops(self.is_stop, jnp.asarray(np.where(table == self.stopped, states - 1, table)))

    @property
    def stopped(self) -> int:
        return len(self.transitions) - 1

    def states(
        self, tokens: Int[Array, " W"], readable: Bool[Array, " W"], start: Int[ArrayLike, ""] = 0
    ) -> Int[Array, " W"]:
        """Returns the state after each position, reading only the `readable` tokens."""
        if self.stopped == 1:  # No stop string has several bytes, so no partial match exists.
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
    """Builds the byte transitions. A state is the longest stop-string prefix that ends the text."""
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
    """Delays a stop token while a mask precedes it, except on a block's last step.

    The stop tokens that pad an answer are often the model's most confident predictions. If they are
    committed first, they spread leftwards and crowd out the answer.
    """

    noise: ClassVar = None
    alters_probabilities: ClassVar = False
    block_span = 1

    stop_last: bool = setting(False)

    def propose(self, state: None, row: Row, prediction: Prediction) -> Prediction:
        early = row.is_stop[prediction.proposal] & (jnp.cumsum(row.masked) > 1)
        held = self.stop_last & early & ~row.last_step
        return prediction._replace(candidates=prediction.candidates & ~held)
