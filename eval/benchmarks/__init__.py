"""The benchmarks that the field reports. Each is a file that defines a `Benchmark`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mdlm.scorers import Scorer


class Protocol(NamedTuple):
    """How a benchmark is run. Flags override each of these."""

    shots: int
    max_tokens: int
    settings: Mapping[str, Any] = {}  # For every sampler.
    by_likelihood: bool = False  # Take the likeliest choice, and generate nothing.


class Benchmark(NamedTuple):
    source: str
    shot_source: str  # Empty if it takes no shots.
    # A record's fields as the template and the scorer read them. `solution` is a shot's answer.
    read: Callable[[dict[str, Any], str], dict[str, Any]]
    template: str
    stop: tuple[str, ...]
    scorer: Scorer
    protocols: Mapping[str, Protocol]  # By variant.
    preamble: str = ""  # Before the shots.
    choices: tuple[str, ...] = ()
    runs_code: bool = False
