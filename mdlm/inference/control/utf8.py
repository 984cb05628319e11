"""Converts an automaton over characters to a table of moves over their UTF-8 bytes."""

import re

import numpy as np
from jaxtyping import Int

from mdlm.inference.control.determinize import MOST_STATES, Determinizer, Dfa, too_many_states

Spans = tuple[tuple[int, int, int], ...]  # Ranges of code points, each with the state it leads to.
# For 2, 3 and 4 bytes: the first leading byte, the code points per leading byte, and their range.
_LENGTHS = (0xC0, 64, 0x80, 0x800), (0xE0, 64**2, 0x800, 0x10000), (0xF0, 64**3, 0x10000, 0x110000)


def byte_moves(dfa: Dfa, builder: Determinizer) -> Int[np.ndarray, "Q 256"]:
    """State 0 is dead, state i + 1 is `dfa`'s state i, and the others are within a character."""
    moves, cuts = np.zeros((MOST_STATES, 256), np.int32), builder.cuts
    inner, wide_rows = dict[tuple[int, Spans], int](), dict[frozenset[tuple[int, int]], int]()
    ascii_bits, first_inner = (1 << cuts.index(0x80)) - 1, len(dfa.edges) + 1
    if first_inner > MOST_STATES:
        raise too_many_states()

    def spans_of(mask: int, target: int) -> list[tuple[int, int, int]]:
        runs = re.finditer("1+", f"{mask:b}"[::-1])
        return [(cuts[run.start()], cuts[run.end()], target) for run in runs]

    def fill(state: int, first_byte: int, width: int, spans: Spans) -> None:
        """Sets the moves of `state`, in which each byte selects `width` code points."""
        if width == 1:
            for start, stop, target in spans:
                moves[state, first_byte + start : first_byte + stop] = target
            return
        parts: dict[int, list[tuple[int, int, int]]] = {}
        for start, stop, target in spans:
            for i in range(start // width, (stop - 1) // width + 1):
                part = max(start - i * width, 0), min(stop - i * width, width), target
                parts.setdefault(i, []).append(part)
        builder.spend(len(spans) + len(parts))
        for i, own in parts.items():
            if (key := (width, tuple(own))) not in inner:
                inner[key] = first_inner + len(inner)
                if inner[key] >= MOST_STATES:
                    raise too_many_states()
                fill(inner[key], 0x80, width // 64, key[1])
            moves[state, first_byte + i] = inner[key]

    for state, onward in enumerate(dfa.edges, 1):
        narrow = [x for to, mask in onward.items() for x in spans_of(mask & ascii_bits, to + 1)]
        fill(state, 0, 1, tuple(narrow))
        wide = frozenset((x & ~ascii_bits, to + 1) for to, x in onward.items() if x > ascii_bits)
        if wide_rows.setdefault(wide, state) != state:
            moves[state, 0x80:] = moves[wide_rows[wide], 0x80:]
            continue
        spans = sorted(span for mask, target in wide for span in spans_of(mask, target))
        builder.spend(len(narrow) + 2 * len(spans))
        for first_byte, width, low, high in _LENGTHS:
            own = [(max(a, low), min(b, high), to) for a, b, to in spans if a < high and b > low]
            fill(state, first_byte, width, tuple(own))
    return moves[: first_inner + len(inner)].copy()
