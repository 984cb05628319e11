"""Compiles a regex to a finite automaton over bytes, and then to one over classes of tokens.

State 0 is the dead state and state 1 is the start. Shapes use Q for states and C for classes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.control.determinize import Determinizer
from mdlm.inference.control.expressions import Expression, TooLargeError
from mdlm.inference.control.patterns import PatternReader
from mdlm.inference.control.utf8 import byte_moves

MOST_MOVES = 2**23
Pattern = str | Expression  # A regex, or what `schema_pattern` returns.


class Automaton(NamedTuple):
    moves: Int[np.ndarray, "Q C"]
    accepts: Bool[np.ndarray, " Q"]

    def matches(self, symbols: Sequence[int]) -> bool:
        return bool(self.accepts[functools.reduce(self.moves.item, symbols, 1)])


@functools.lru_cache(maxsize=16)
def byte_automaton(pattern: Pattern) -> Automaton:
    """Returns the minimal automaton for the UTF-8 of the texts that `re.fullmatch` accepts."""
    expression = PatternReader().read(pattern) if isinstance(pattern, str) else pattern
    builder = Determinizer(expression)
    dfa = builder.build(expression)
    moves = byte_moves(dfa, builder)
    return Automaton(moves, np.pad(dfa.accepts, (1, len(moves) - len(dfa.accepts) - 1)))


class TokenAutomaton(NamedTuple):
    """An automaton over token classes. Tokens with identical transitions share a class."""

    automaton: Automaton
    classes: Int[np.ndarray, " V"]
    spaced: Bool[np.ndarray, " V"]  # Whether a token begins with a space.


@functools.lru_cache(maxsize=4)
def token_automaton(
    pattern: Pattern, tokenizer: Tokenizer, stops: tuple[int, ...]
) -> TokenAutomaton:
    """Builds the token automaton. After a match, `stops` lead to a state that allows only them."""
    moves, accepts = byte_automaton(pattern)
    pieces = [tokenizer.piece(token) for token in range(tokenizer.size)]
    columns, found = _columns(moves, pieces)
    found[list(stops)] = -1
    kinds, classes = np.unique(found, return_inverse=True)
    if len(moves) * len(kinds) > MOST_MOVES:
        raise _too_many_moves(len(moves), len(kinds))
    ended, accepts = len(moves), np.append(accepts, True)
    table = np.pad(np.stack([columns[kind] for kind in kinds], 1), [(0, 1), (0, 0)])
    table[:, classes[list(stops)]] = np.where(accepts, ended, 0)[:, None]
    spaced = np.array([piece.startswith(b" ") for piece in pieces])
    return TokenAutomaton(Automaton(table.astype(np.int32), accepts), classes, spaced)


def _columns(
    moves: Int[np.ndarray, "Q 256"], pieces: Sequence[bytes]
) -> tuple[list[Int[np.ndarray, " Q"]], Int[np.ndarray, " V"]]:
    """Returns the distinct columns, which say where a text leads from each state, and each piece's.

    A text's column follows from its last byte and the column of the rest. Few columns are distinct,
    so each such step is computed once for the whole vocabulary.
    """
    by_byte = np.ascontiguousarray(moves.T, np.int16)
    columns = [np.arange(len(moves), dtype=np.int16)]
    numbers, steps, found = {columns[0].tobytes(): 0}, dict[tuple[int, int], int](), []
    for piece in pieces:
        number = 0
        for byte in piece:
            if (number, byte) not in steps:
                column = by_byte[byte].take(columns[number]).tobytes()
                steps[number, byte] = numbers.setdefault(column, len(numbers))
                if len(numbers) > len(columns):
                    columns.append(np.frombuffer(column, np.int16))
                    if len(moves) * len(columns) > 8 * MOST_MOVES:  # Some are only of prefixes.
                        raise _too_many_moves(len(moves), len(columns))
            number = steps[number, byte]
        found.append(number)
    return columns, np.array(found)


def _too_many_moves(states: int, kinds: int) -> TooLargeError:
    return TooLargeError(
        f"the automaton has {states} states for {kinds} kinds of token, over {MOST_MOVES} moves",
        "shorten its counted repeats, or give the schema fewer names and values",
    )
