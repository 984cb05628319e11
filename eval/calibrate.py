"""Finds the cheapest sampler that scores as well as decoding one token per pass."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mdlm.core.errors import InputError
from mdlm.eval.entries import Entry, parse_entries
from mdlm.eval.score import Request, Result, describe_run, measure
from mdlm.eval.tasks import Task
from mdlm.inference.language_model import LanguageModel
from mdlm.sampling.denoiser import abilities

_SHORTLIST = 3
_THRESHOLDS = "threshold=0.5/0.7/0.8/0.9/0.95/0.98/0.99/0.995/0.998/0.999"
_BOUNDS = "bound=3/2/1.5/1/0.7/0.5/0.3/0.2/0.1/0.05/0.02/0.01"
# Maps each sweep, ordered from aggressive to conservative, to the model ability that it needs.
_SWEEPS = {
    f"threshold+reflect@{_THRESHOLDS}": "reflect",
    f"entropy+reflect@{_BOUNDS}": "reflect",
    f"threshold@{_THRESHOLDS}": None,
    f"entropy@{_BOUNDS}": None,
    "threshold@factor=4/2/1/0.5/0.2/0.1/0.05/0.02": None,
    f"less@{_THRESHOLDS}": None,
    f"klass@{_THRESHOLDS}": None,
    f"wino@{_THRESHOLDS}": "shadows",
    f"asrd@{_THRESHOLDS}": "shadows",
    "confidence@steps=2/4/6/8/12/16/24/32": None,
}


def calibrate(
    model: LanguageModel,
    task: Task,
    request: Request,
    *,
    samplers: str | None,
    shared: Mapping[str, Any],
    tolerance: float,
    cost: str,
) -> dict[str, Any]:
    """Searches on the even examples, and confirms on the odd ones. Returns the report.

    Settings that pass the search are tried from the cheapest up until one is confirmed. If none
    is, the reference is chosen. A sweep ends once it has passed twice, or once its cost is
    rising and above those of the `_SHORTLIST` cheapest settings that have passed.
    """
    if len(task.records) < 2:
        raise InputError(
            "calibration needs two examples or more, and hundreds to mean much; add some"
        )
    able = abilities(model.denoiser) | {None}
    samplers = samplers or ",".join(sweep for sweep, need in _SWEEPS.items() if need in able)
    # Without a scorer, quality is agreement with the reference, which needs greedy decoding.
    shared = shared if task.scorer else {"temperature": 0.0, **shared}
    entries = parse_entries(samplers, model, shared)
    if any(entry.name.partition("@")[0] == "auto" for entry in entries):
        raise InputError("auto is what calibration chooses; leave it out of --samplers")
    (reference,) = parse_entries("confidence@steps=0@order=confidence", model, shared)
    reference = reference._replace(name="confidence", series="confidence")
    search, confirm = (task._replace(records=task.records[half::2]) for half in (0, 1))

    def good(result: Result) -> bool:
        return bool(result["difference"] >= -tolerance - 1e-9)

    searched = [measure(search, reference, request, None)]
    shortlist: list[tuple[float, Entry]] = []
    for _, sweep in itertools.groupby(entries, lambda entry: entry.series):
        passed, before = 0, math.inf
        for entry in sweep:
            limit = shortlist[-1][0] if len(shortlist) == _SHORTLIST else searched[0][cost]
            searched.append(result := measure(search, entry, request, searched[0]))
            if good(result) and result[cost] < limit:
                shortlist = sorted([*shortlist, (result[cost], entry)], key=lambda x: x[0])
                shortlist, passed = shortlist[:_SHORTLIST], passed + 1
            if passed == 2 or result[cost] >= max(limit, before):
                break
            before = result[cost]

    confirmed, chosen = [measure(confirm, reference, request, None)], reference
    for _, entry in shortlist:
        confirmed.append(measure(confirm, entry, request, confirmed[0]))
        if good(confirmed[-1]):
            chosen = entry
            break
    return describe_run(model, task, request) | {
        "quality": "score" if task.scorer else "agreement with the reference",
        "tolerance": tolerance,
        "cost": cost,
        "chosen": {
            "name": chosen.name,
            "sampler": chosen.name.partition("@")[0],
            "settings": chosen.sampler.settings(),
        },
        "search": _without_outputs(searched),
        "confirmation": _without_outputs(confirmed),
    }


def _without_outputs(results: Sequence[Result]) -> list[Result]:
    return [{k: v for k, v in result.items() if k != "outputs"} for result in results]
