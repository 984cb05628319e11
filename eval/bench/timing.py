"""Times implementations ("sides") of one job in turns, after checking that their outputs agree."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from mdlm.core.cpu import usable_cores
from mdlm.core.errors import describe
from mdlm.core.progress import progress

Side = Callable[[], Any]  # A side must block until its device has finished.
Result = dict[str, Any]
CORES = usable_cores()
LEAST_SECONDS = 1.0  # A timing repeats a short job for at least this long.
REST_SECONDS = 0.2  # A pause, since the previous side's threads keep spinning on the cores.


class Disagreement(Exception):
    """Raised when two sides did not do the same job, so that their times are not comparable."""


def race(
    label: str,
    ours: Side,
    baselines: Mapping[str, Side],
    check: Callable[[Any, Any], Result],
    *,
    work: tuple[int, str],
    repeats: int,
) -> Result:
    """Times `ours` against `baselines`, and reports the speed ratio to the fastest baseline.

    Any baseline but the first may fail, and is then left out. `check` takes our first output and a
    baseline's, and either raises or returns measures of their agreement.
    """
    sides, left_out = {"mdlm": ours, **baselines}, {}
    results: dict[str, Result] = {}
    for index, (name, side) in enumerate(sides.items()):
        print(f"  {label}: warming up {name}", file=sys.stderr)
        try:
            began, output = time.perf_counter(), side()
            if index > 1:  # Compiled modes may compile or record once more.
                side()
            result: Result = {"warm_up_seconds": time.perf_counter() - began, "seconds": []}
            if not index:
                expected = output
            results[name] = result | (check(expected, output) if index else {})
        except Exception as error:
            if index < 2:
                raise
            left_out[name] = describe(error)

    names = [*results]
    turns = [names[(r + i) % len(names)] for r in range(repeats) for i in range(len(names))]
    for name in progress(turns, desc=f"  {label}", unit="timing", leave=False):
        results[name]["seconds"].append(_timed(sides[name]))
    for result in results.values():
        result["median"] = statistics.median(result["seconds"])
        result["per_second"] = work[0] / result["median"]
    outcome = {"label": label, "work": work[0], "unit": work[1], "sides": results}
    if baselines:
        best = min(names[1:], key=lambda name: results[name]["median"])
        us, them = results["mdlm"], results[best]
        ratios = [b / a for a, b in zip(us["seconds"], them["seconds"], strict=True)]
        outcome |= {"baseline": best, "ratio": them["median"] / us["median"]}
        outcome |= {"ratio_range": [min(ratios), max(ratios)], "left_out": left_out}
    return outcome


def _timed(side: Side) -> float:
    time.sleep(REST_SECONDS)
    began, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - began < LEAST_SECONDS:
        side()
        calls += 1
    return (time.perf_counter() - began) / calls


def unchecked(ours: Any, theirs: Any) -> Result:
    return {}


def is_exact(precision: str) -> bool:
    """Returns whether matmuls run in full float32. Accelerators round even float32 products."""
    return precision == "float32" and jax.default_backend() == "cpu"


def same_rows(ours: Sequence[Any], theirs: Sequence[Any], least: float) -> Result:
    share = statistics.fmean(a == b for a, b in zip(ours, theirs, strict=True))
    if share < least:
        raise Disagreement(f"only {share:.0%} of the answers are the same on both sides")
    return {"same_answers": share}
