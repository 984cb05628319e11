"""Converts an expression to a minimal deterministic automaton over characters, in bounded work.

The code points are cut into intervals that no character set divides. A set is then a bit mask.
"""

import collections
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from mdlm.inference.control.expressions import (
    Characters,
    Expression,
    Graph,
    Intersection,
    TooLargeError,
)

MOST_STATES, MOST_STEPS, MOST_INTERVALS = 4096, 1_500_000, 16_384
_MOST_UNMERGED = 4 * MOST_STATES  # The states before minimization.


class Dfa(NamedTuple):
    """State 0 is the start, and a character without an edge is rejected."""

    edges: list[dict[int, int]]  # For each state, the mask of the characters that lead to another.
    accepts: list[bool]


def too_many_states() -> TooLargeError:
    return TooLargeError(f"the automaton has more than {MOST_STATES} states")


class Determinizer:
    """Builds the automata of an expression and its parts, which share one budget of steps.

    Attributes:
        cuts: Bit i of a mask stands for the code points from `cuts[i]` up to `cuts[i + 1]`.
    """

    def __init__(self, root: Expression) -> None:
        self._steps, self._built = 0, dict[Expression, Dfa]()
        sets = _character_sets(root)
        self.spend(sum(len(each.ranges) for each in sets))
        self.cuts = sorted({0, 0x80, *(x for each in sets for span in each.ranges for x in span)})
        if len(self.cuts) > MOST_INTERVALS:
            cause = f"the pattern has more than {MOST_INTERVALS} ranges of characters"
            raise TooLargeError(cause, "use fewer and wider ranges")
        bits = {cut: 1 << i for i, cut in enumerate(self.cuts)}
        self._masks = {x: sum(bits[stop] - bits[start] for start, stop in x.ranges) for x in sets}

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise TooLargeError(
                f"the automaton takes more than {MOST_STEPS} steps to build",
                "shorten its counted repeats, above all those that can match a text in many ways",
            )

    def build(self, expression: Expression) -> Dfa:
        if expression not in self._built:
            if isinstance(expression, Intersection):
                dfa = self._product(*map(self.build, expression.parts))
            else:
                dfa = self._subsets(*self._nondeterministic(expression))
            self.spend(5 * sum(map(len, dfa.edges)))
            self._built[expression] = _minimal(dfa)
        return self._built[expression]

    def _nondeterministic(self, root: Expression) -> tuple[dict, dict]:
        """Returns each state's labelled and empty edges. State 0 starts and state 1 accepts."""
        labelled, empty = collections.defaultdict(list), collections.defaultdict(list)
        pending: list[tuple[int, Expression | None, int]] = [(0, root, 1)]
        free = 2
        self.spend(2 * root.size)
        while pending:
            source, label, target = pending.pop()
            if label is None:
                empty[source].append(target)
            elif isinstance(label, Characters):
                labelled[source].append((self._masks[label], target))
            else:
                if isinstance(label, Graph):
                    finals, states = label.finals, label.states
                    pending += [(free + a, inner, free + b) for a, inner, b in label.edges]
                else:
                    edges, accepts = self.build(label)
                    finals, states = [i for i, x in enumerate(accepts) if x], len(edges)
                    self.spend(states + sum(map(len, edges)))
                    for state, onward in enumerate(edges, free):
                        labelled[state] += [(mask, free + to) for to, mask in onward.items()]
                empty[source].append(free)
                for state in finals:
                    empty[free + state].append(target)
                free += states
        return dict(labelled), dict(empty)

    def _subsets(self, labelled: dict, empty: dict) -> Dfa:
        """Applies the subset construction."""
        numbers, subsets, dfa = {frozenset([0]): 0}, [frozenset([0])], Dfa([], [])
        for subset in subsets:
            reached, pending, targets = set(subset), list(subset), collections.defaultdict(set)
            steps = 10
            while pending:
                state = pending.pop()
                for mask, target in labelled.get(state, ()):
                    targets[mask].add(target)
                    steps += 1
                for target in empty.get(state, ()):
                    steps += 1
                    if target not in reached:
                        reached.add(target)
                        pending.append(target)
            self.spend(steps)
            onward = collections.defaultdict[int, int](int)
            for mask, states in self._disjoint(targets):
                if states not in numbers:
                    numbers[states] = len(subsets)
                    subsets.append(states)
                onward[numbers[states]] |= mask
            if len(subsets) > _MOST_UNMERGED:
                raise too_many_states()
            dfa.edges.append(onward)
            dfa.accepts.append(1 in reached)
        return dfa

    def _disjoint(self, targets: dict[int, set[int]]) -> Iterable[tuple[int, frozenset[int]]]:
        """Splits overlapping masks, so that each character leads to one set of states."""
        parts, seen = dict[int, frozenset[int]](), 0
        for mask, states in targets.items():
            if mask & seen:
                self.spend(sum(1 + (len(parts[x]) + len(states)) // 8 for x in parts))
                for other in [x for x in parts if x & mask]:
                    before = parts.pop(other)
                    parts[other & mask] = before | states
                    if other & ~mask:
                        parts[other & ~mask] = before
            if mask & ~seen:
                parts[mask & ~seen] = frozenset(states)
            seen |= mask
        return parts.items()

    def _product(self, first: Dfa, second: Dfa) -> Dfa:
        numbers, pairs, dfa = {(0, 0): 0}, [(0, 0)], Dfa([], [])
        for a, b in pairs:
            self.spend(5 + len(first.edges[a]) * len(second.edges[b]))
            onward = {}
            for pair in itertools.product(first.edges[a], second.edges[b]):
                if mask := first.edges[a][pair[0]] & second.edges[b][pair[1]]:
                    if pair not in numbers:
                        numbers[pair] = len(pairs)
                        pairs.append(pair)
                    onward[numbers[pair]] = mask
            if len(pairs) > _MOST_UNMERGED:
                raise too_many_states()
            dfa.edges.append(onward)
            dfa.accepts.append(first.accepts[a] and second.accepts[b])
        return dfa


def _character_sets(root: Expression) -> list[Characters]:
    seen, pending = {root}, [root]
    for node in pending:
        if not isinstance(node, Characters):
            parts = [x for _, x, _ in node.edges if x] if isinstance(node, Graph) else node.parts
            pending += {*parts} - seen
            seen.update(parts)
    return [node for node in pending if isinstance(node, Characters)]


def _minimal(dfa: Dfa) -> Dfa:
    """Drops the states that lead to no match, and merges the others by Hopcroft's algorithm."""
    sources: list[list[tuple[int, int]]] = [[] for _ in dfa.edges]
    for state, onward in enumerate(dfa.edges):
        for target, mask in onward.items():
            sources[target].append((state, mask))
    finals = {state for state, accepts in enumerate(dfa.accepts) if accepts}
    live, pending = set(finals), list(finals)
    while pending:
        found = {state for state, _ in sources[pending.pop()] if state not in live}
        live |= found
        pending += found
    if 0 not in live:
        return Dfa([{}], [False])

    blocks, block_of, waiting = (
        [finals, live - finals],
        {x: int(x not in finals) for x in live},
        {0, 1},
    )
    while waiting:
        into = collections.defaultdict[int, int](int)  # The characters that lead into the block.
        for target in blocks[waiting.pop()]:
            for state, mask in sources[target]:
                into[state] |= mask
        splits: dict[int, dict[int, set[int]]] = {}
        for state, mask in into.items():
            splits.setdefault(block_of[state], {}).setdefault(mask, set()).add(state)
        for block, groups in splits.items():
            pieces = [block]
            for group in groups.values():
                if len(group) < len(blocks[block]):
                    blocks[block] -= group
                    block_of |= dict.fromkeys(group, len(blocks))
                    pieces.append(len(blocks))
                    blocks.append(group)
            if block not in waiting:
                pieces.remove(max(pieces, key=lambda piece: len(blocks[piece])))
            waiting.update(pieces)

    firsts = sorted(min(block) for block in blocks if block)
    numbers = {block_of[state]: i for i, state in enumerate(firsts)}
    edges: list[dict[int, int]] = [collections.defaultdict(int) for _ in firsts]
    for merged, state in zip(edges, firsts, strict=True):
        for target, mask in dfa.edges[state].items():
            if target in live:
                merged[numbers[block_of[target]]] |= mask
    return Dfa(edges, [dfa.accepts[state] for state in firsts])
