"""The benchmarks that the field reports. Each is a file that defines a `Benchmark`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mdlm.tasks import Scorer


class Choices(NamedTuple):
    """The answers of a multiple-choice question. The most likely one is chosen."""

    texts: tuple[str, ...]
    eos: bool = False  # Whether a visible EOS follows the answer.
    max_length: int | None = None  # A longer row is cut on the left.


class Protocol(NamedTuple):
    """How a benchmark is run. Flags override each of these."""

    shots: int
    max_tokens: int
    settings: Mapping[str, Any] = {}  # These apply to every sampler.
    choices: Choices | None = None  # If set, picks the most likely choice instead of generating.
    overrides: Mapping[str, Any] = {}  # Fields of the `Benchmark` that differ in this protocol.


class Benchmark(NamedTuple):
    source: str
    shot_source: str  # Empty if it takes no shots.
    # Converts a record to the fields that the template and scorer use. `solution` is a shot's
    # answer.
    read: Callable[[dict[str, Any], str], dict[str, Any]]
    template: str
    stop: tuple[str, ...]
    scorer: Scorer
    protocols: Mapping[str, Protocol]  # Keyed by variant name.
    preamble: str = ""  # The text before the few-shot examples.
    runs_code: bool = False
