"""Reads `--samplers`: entries such as `less`, `confidence:margin@steps=4/8` or `mine:rule`."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from mdlm.config import parse_value
from mdlm.errors import InputError
from mdlm.generation import LanguageModel, make_sampler
from mdlm.sampling import Sampler


class Entry(NamedTuple):
    name: str  # As it would be written on its own.
    series: str  # The sweep that it is a point of.
    sampler: Sampler


def parse_entries(
    text: str, model: LanguageModel, shared: Mapping[str, Any], revise: bool = False
) -> list[Entry]:
    """`@field=a/b/c` sweeps a setting, and several such give every combination."""
    entries = []
    for series in map(str.strip, text.split(",")):
        spec, *assignments = series.split("@")
        if not spec or "=" in spec or not all("=" in assignment for assignment in assignments):
            raise InputError(
                f"cannot read {series!r} in --samplers; write NAME, NAME@FIELD=VALUE or "
                "NAME@FIELD=A/B/C, with commas between entries"
            )
        options = [
            [(field, value) for value in values.split("/")]
            for field, _, values in (assignment.partition("=") for assignment in assignments)
        ]
        for point in itertools.product(*options):
            name = "@".join([spec, *(f"{field}={value}" for field, value in point)])
            settings = {**shared, **{field: parse_value(value) for field, value in point}}
            entries.append(Entry(name, series, make_sampler(model, spec, settings, revise=revise)))
    return entries
