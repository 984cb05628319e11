"""Compiles a regex to a finite automaton over bytes, and then to one over classes of tokens.

State 0 is the dead state and state 1 is the start. Shapes use Q for states and C for classes.
"""

import functools
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mdlm.core.errors import InputError
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.control.patterns import spelt_out

MOST_STATES, MOST_MOVES, MOST_SECONDS = 4096, 2**23, 10
_MARK = "\U0010ffff"  # A Unicode noncharacter, which marks the start of the text.
_SMALLER = r"shorten its counted repeats, or write [0-9] and [A-Za-z] for \d and \w"


class Automaton(NamedTuple):
    moves: Int[np.ndarray, "Q C"]
    accepts: Bool[np.ndarray, " Q"]

    def matches(self, symbols: Sequence[int]) -> bool:
        return bool(self.accepts[functools.reduce(self.moves.item, symbols, 1)])


@functools.lru_cache(maxsize=16)
def byte_automaton(pattern: str) -> Automaton:
    """Returns the minimal automaton for the UTF-8 of the texts that `re.fullmatch` accepts."""
    # outlines-core stops at the first match unless `$` follows, and `$` cannot come first. It also
    # builds a search automaton, which is huge if one match can begin inside another.
    marked = f"{_MARK}(?:{spelt_out(pattern, without=_MARK)})!$"
    script = str(Path(__file__).with_name("determinize.py"))
    command = [sys.executable, "-P", script, str(4 * MOST_STATES)]
    too_large = InputError(f"the automaton has more than {MOST_STATES} states; {_SMALLER}")
    try:
        made = subprocess.run(
            command, input=marked.encode(), capture_output=True, timeout=MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"the automaton takes over {MOST_SECONDS} s to build; {_SMALLER}"
        ) from None
    if made.returncode:
        cause = made.stderr.decode(errors="replace").strip().rpartition("\n")[2][:100]
        raise InputError(f"the pattern makes no automaton ({cause}); {_SMALLER}")
    start, finals, transitions = json.loads(made.stdout)
    if not transitions:
        raise too_large
    for byte in _MARK.encode():
        start = transitions.pop(str(start))[str(byte)]
    numbers = {
        state: i for i, state in enumerate(dict.fromkeys([start, *map(int, transitions)]), 1)
    }
    moves = np.zeros((len(numbers) + 1, 257), np.int32)
    for state, onward in transitions.items():
        moves[numbers[int(state)], [*map(int, onward)]] = [numbers[x] for x in onward.values()]
    accepts = np.isin(moves[:, ord("!")], [numbers[state] for state in finals])
    automaton = _minimal(Automaton(moves[:, :256], accepts))
    if len(automaton.moves) > MOST_STATES:
        raise too_large
    return automaton


def _minimal(automaton: Automaton) -> Automaton:
    """Minimizes by Moore's algorithm. Groups are numbered by first state, so 0 and 1 are kept."""
    moves, accepts = automaton
    distinct, groups, count = np.unique(moves, axis=1), accepts.astype(int), 0
    while count <= groups.max():
        count, seen = groups.max() + 1, dict[bytes, int]()
        rows = np.column_stack([groups, groups[distinct]])
        groups = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in rows])
    first = np.unique(groups, return_index=True)[1]
    return Automaton(groups[moves[first]].astype(np.int32), accepts[first])


class TokenAutomaton(NamedTuple):
    """An automaton over token classes. Tokens with identical transitions share a class."""

    automaton: Automaton
    classes: Int[np.ndarray, " V"]
    spaced: Bool[np.ndarray, " V"]  # Whether a token begins with a space.


@functools.lru_cache(maxsize=4)
def token_automaton(pattern: str, tokenizer: Tokenizer, stops: tuple[int, ...]) -> TokenAutomaton:
    """Builds the token automaton. After a match, `stops` lead to a state that allows only them."""
    moves, accepts = byte_automaton(pattern)
    pieces = [tokenizer.piece(token) for token in range(tokenizer.size)]
    sizes = np.array([*map(len, pieces)])
    starts, text = np.cumsum(sizes) - sizes, np.frombuffer(b"".join(pieces), np.uint8)

    def after(state: int, tokens: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Returns the state after each token. All advance together, and most die on byte one."""
        states, reading, read = np.full(len(tokens), state), np.arange(len(tokens)), 0
        while len(reading := reading[(sizes[tokens[reading]] > read) & (states[reading] > 0)]):
            states[reading] = moves[states[reading], text[starts[tokens[reading]] + read]]
            read += 1
        return states

    # Each token's column of transitions is hashed to 64 bits, to avoid storing the full table.
    weights = np.random.default_rng(0).integers(2**64, size=(2, len(moves)), dtype=np.uint64)
    tokens, digests = np.arange(tokenizer.size), np.zeros(tokenizer.size, np.uint64)
    for state in range(1, len(moves)):
        digests += weights[0, state] * weights[1, after(state, tokens)]
    digests[list(stops)] = 0
    _, first, classes = np.unique(digests, return_index=True, return_inverse=True)
    if len(moves) * len(first) > MOST_MOVES:
        raise InputError(
            f"the automaton has {len(moves)} states for {len(first)} kinds of token, more than "
            f"{MOST_MOVES} moves; {_SMALLER}"
        )
    ended, accepts = len(moves), np.append(accepts, True)
    table = np.stack([*(after(state, first) for state in range(ended)), 0 * first])
    table[:, classes[list(stops)]] = np.where(accepts, ended, 0)[:, None]
    spaced = np.array([piece.startswith(b" ") for piece in pieces])
    return TokenAutomaton(Automaton(table.astype(np.int32), accepts), classes, spaced)
