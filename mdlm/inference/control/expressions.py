"""Regular languages as trees, which both regexes and JSON schemas are converted to.

Each node knows its size with every repeat written out, so a tree that is too large is refused as it
is put together. Nodes are shared between trees, and they compare by identity.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence

from mdlm.core.errors import InputError

MOST_SIZE = 100_000
Ranges = tuple[tuple[int, int], ...]  # Sorted, disjoint ranges of code points, without their stops.


class TooLargeError(InputError):
    """A limit on the size of an automaton, or on the work of building it, was reached."""

    def __init__(self, cause: str, fix: str = "") -> None:
        fix = fix or r"shorten its counted repeats, or write [0-9] and [A-Za-z] for \d and \w"
        super().__init__(f"{cause}; {fix}")
        self.cause = cause


def check_size(size: int) -> None:
    if size > MOST_SIZE:
        raise TooLargeError(f"written out, the pattern has more than {MOST_SIZE} parts")


class Characters:
    """Any one character of a set."""

    size = 1

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges


class Graph:
    """The texts along the paths from state 0 to one of `finals`. None labels an empty edge."""

    def __init__(self, edges: Iterable["Edge"], finals: Iterable[Hashable]) -> None:
        numbers: dict[Hashable, int] = {0: 0}
        self.size, self.edges = 1, list[tuple[int, Expression | None, int]]()
        for source, label, target in edges:
            self.size += label.size if label else 1
            if self.size > MOST_SIZE:
                check_size(self.size)
            start = numbers.setdefault(source, len(numbers))
            self.edges.append((start, label, numbers.setdefault(target, len(numbers))))
        self.finals = [numbers[state] for state in finals if state in numbers]
        self.states = len(numbers)


class Intersection:
    """The texts that both expressions match."""

    def __init__(self, first: "Expression", second: "Expression") -> None:
        self.parts = first, second
        self.size: int = first.size + second.size


Expression = Characters | Graph | Intersection
Edge = tuple[Hashable, Expression | None, Hashable]


@functools.lru_cache(maxsize=4096)
def character(char: str) -> Characters:
    return Characters(((ord(char), ord(char) + 1),))


def literal(text: str) -> Expression:
    return Graph(((i, character(char), i + 1) for i, char in enumerate(text)), [len(text)])


def concat(*parts: Expression) -> Expression:
    if len(parts) == 1:
        return parts[0]
    return Graph(((i, part, i + 1) for i, part in enumerate(parts)), [len(parts)])


def union(options: Iterable[Expression]) -> Expression:
    return Graph(((0, option, 1) for option in options), [1])


def repeat(
    item: Expression, low: int, high: int | None, separator: Expression | None = None
) -> Expression:
    """Matches from `low` to `high` items with `separator` between them. None is no upper limit."""
    copies = max(low, 1) if high is None else high

    def edges() -> Iterable[Edge]:  # State i follows i items, and -i comes just before the ith.
        for i in range(1, copies + 1):
            yield i - 1, separator if i > 1 else None, -i
            yield -i, item, i
        if high is None:
            yield copies, separator, -copies

    return Graph(edges(), range(low, copies + 1))


def subsequence(
    items: Sequence[Expression],
    separator: Expression,
    low: int = 0,
    high: int | None = None,
    required: Sequence[int] = (),
) -> Expression:
    """Matches from `low` to `high` of `items` in their order, with those at `required` indices."""
    high = None if high is None or high >= len(items) else high
    top, needed = max(low, 1) if high is None else high, {*required}

    def edges() -> Iterable[Edge]:  # A state is (items passed, items written up to `top`).
        yield 0, None, (0, 0)
        for i, item in enumerate(items):
            for count in range(min(i, top) + 1):
                if i not in needed:
                    yield (i, count), None, (i + 1, count)
                if count < top or high is None:
                    yield (i, count), separator if count else None, (i, min(count + 1, top), "next")
            for count in range(1, min(i + 1, top) + 1):
                yield (i, count, "next"), item, (i + 1, count)

    return Graph(edges(), [(len(items), count) for count in range(low, min(top, len(items)) + 1)])
