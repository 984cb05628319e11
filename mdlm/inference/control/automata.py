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
    sizes = np.array([*map(len, pieces)])
    starts, text = np.cumsum(sizes) - sizes, np.frombuffer(b"".join(pieces), np.uint8)

    def after(state: int, tokens: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Returns the state after each token. All advance together, a byte at a time."""
        states, reading, read = np.full(len(tokens), state), np.arange(len(tokens)), 0
        while len(reading := reading[(sizes[tokens[reading]] > read) & (states[reading] > 0)]):
            states[reading] = moves[states[reading], text[starts[tokens[reading]] + read]]
            read += 1
        return states

    # Each token's column of transitions is hashed to 64 bits, to avoid storing the full table.
    weights = np.random.default_rng(0).integers(2**64, size=(2, len(moves)), dtype=np.uint64)
    weights[1, 0] = 0  # So a token adds nothing where it is forbidden.
    # Tokens are walked once if they differ only in bytes that the automaton treats alike.
    columns = [column.tobytes() for column in moves.T]
    alike, walked = bytes(map(columns.index, columns)), dict[bytes, int]()
    same = [walked.setdefault(piece.translate(alike), i) for i, piece in enumerate(pieces)]
    tokens = np.array([token for piece, token in walked.items() if piece], int)
    leads, digests = text[starts[tokens]], np.zeros(tokenizer.size, np.uint64)
    for state in range(1, len(moves)):
        alive = tokens[(moves[state] > 0)[leads]]
        digests[alive] += weights[0, state] * weights[1, after(state, alive)]
    digests[sizes == 0] = 1  # An empty token leaves every state as it is.
    digests = digests[same]
    digests[list(stops)] = 0
    _, first, classes = np.unique(digests, return_index=True, return_inverse=True)
    if len(moves) * len(first) > MOST_MOVES:
        raise TooLargeError(
            f"the automaton has {len(moves)} states for {len(first)} kinds of token, more than "
            f"{MOST_MOVES} moves",
            "shorten its counted repeats, or lower the schema's `maxLength` and `maxItems`",
        )
    ended, accepts = len(moves), np.append(accepts, True)
    table = np.stack([*(after(state, first) for state in range(ended)), 0 * first])
    table[:, classes[list(stops)]] = np.where(accepts, ended, 0)[:, None]
    spaced = np.array([piece.startswith(b" ") for piece in pieces])
    return TokenAutomaton(Automaton(table.astype(np.int32), accepts), classes, spaced)
