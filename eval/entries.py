"""Reads `--samplers`: entries such as `less`, `confidence:margin@steps=4/8` or `mine:rule`."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mdlm.core.config import parse_value
from mdlm.core.errors import InputError
from mdlm.inference.generation import default_sampler, make_sampler
from mdlm.inference.language_model import LanguageModel, precision_of
from mdlm.inference.loading import load
from mdlm.objectives.choose import built_in_class
from mdlm.parallel.placement import mesh_of
from mdlm.sampling import Sampler

MOST_LENGTH, MOST_ENTRIES = 20_000, 1000


class Entry(NamedTuple):
    name: str  # The `--samplers` text that selects just this entry.
    series: str  # The sweep that this entry belongs to.
    sampler: Sampler
    model: LanguageModel


def parse_entries(
    text: str, model: LanguageModel, shared: Mapping[str, Any], revise: bool = False
) -> list[Entry]:
    """Parses `--samplers`. `@field=a/b/c` sweeps a setting, and several give every combination."""
    if len(text) > MOST_LENGTH:
        raise InputError(f"--samplers has more than {MOST_LENGTH} characters; shorten it")
    sweeps = [(series, *_sweep(series)) for series in map(str.strip, text.split(","))]
    if sum(math.prod(map(len, options)) for *_, options in sweeps) > MOST_ENTRIES:
        raise InputError(
            f"--samplers has more than {MOST_ENTRIES} combinations; sweep fewer values at a time"
        )
    entries = []
    for series, spec, options in sweeps:
        for point in itertools.product(*options):
            name = "@".join([spec, *(f"{field}={value}" for field, value in point)])
            settings = {**shared, **{field: parse_value(value) for field, value in point}}
            sampler = make_sampler(model, spec, settings, revise=revise)
            entries.append(Entry(name, series, sampler, model))
    return entries


def _sweep(series: str) -> tuple[str, list[list[tuple[str, str]]]]:
    """Returns an entry's sampler and, for each of its settings, the (field, value) pairs to try."""
    spec, *assignments = series.split("@")
    if not spec or "=" in spec or not all("=" in assignment for assignment in assignments):
        raise InputError(
            f"cannot read {series!r:.200} in --samplers; write NAME, NAME@FIELD=VALUE or "
            "NAME@FIELD=A/B/C, with commas between entries"
        )
    pairs = (assignment.split("=", 1) for assignment in assignments)
    return spec, [[(field, value) for value in values.split("/")] for field, values in pairs]


def of_rounds(model: LanguageModel, shared: Mapping[str, Any]) -> list[Entry]:
    """Returns an entry for each distillation round's student up to `model`, with its sampler."""
    path, last = model.origin["path"], model.origin["step"]
    rounds, entries = built_in_class(model.config).schedule_rounds(model.config), []
    if rounds is None:
        raise InputError(f"{path} has no rounds; leave out --rounds, or name a :distill run")
    alike = {"mesh": mesh_of(model.denoiser), "dtype": model.config.model.dtype}
    alike["quantize"] = precision_of(model)["quantize"]
    for step in [*range(rounds.length, last, rounds.length), last]:
        student = load(path, step=step, weights=model.origin["weights"], **alike)
        spec = f"{default_sampler(student)}@steps={rounds.steps(step)}"
        (entry,) = parse_entries(spec, student, shared)
        entries.append(entry._replace(name=f"round {rounds.number(step)}: {spec}", series=path))
    return entries


def against(entries: Sequence[Entry], others: Sequence[LanguageModel]) -> list[Entry]:
    """Returns the samplers of `entries` on each of the other models, followed by `entries`."""
    if not others:
        return list(entries)
    compared: dict[tuple[str, str], Entry] = {}
    for model in [*others, None]:
        for entry in entries:
            path = (model or entry.model).origin["path"]
            name = entry.name.rpartition(": ")[2] if model else entry.name
            series = (
                path if entry.series == entry.model.origin["path"] else f"{path} {entry.series}"
            )
            try:
                entry.sampler.check((model or entry.model).denoiser)
            except ValueError as error:
                raise InputError(f"{path}: {error}") from None
            labelled = Entry(f"{path} {name}", series, entry.sampler, model or entry.model)
            compared.setdefault((path, name), labelled)
    return list(compared.values())
