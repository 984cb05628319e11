"""Builds few-shot prompts from a benchmark's examples."""

import collections
import itertools
from pathlib import Path
from typing import Any

from mdlm.core.errors import InputError, describe, explained, suggest
from mdlm.data import readers
from mdlm.data.files import Reading, Record
from mdlm.eval.benchmarks import Benchmark, Protocol, gsm8k, humaneval, mmlu

BENCHMARKS = {"gsm8k": gsm8k.BENCHMARK, "humaneval": humaneval.BENCHMARK, "mmlu": mmlu.BENCHMARK}

_FIELDS = "choices", "subject", "test", "entry_point"  # In addition to the standard fields.

Example = tuple[str, dict[str, Any]]


def find(task: str) -> tuple[Benchmark, Protocol] | None:
    name, _, variant = task.partition(":")
    if name not in BENCHMARKS:
        return None
    protocols = BENCHMARKS[name].protocols
    if variant not in protocols:
        raise InputError(
            f"{name} has no protocol {variant!r}; {suggest(variant, filter(None, protocols))}"
        )
    return BENCHMARKS[name]._replace(**protocols[variant].overrides), protocols[variant]


def read_examples(benchmark: Benchmark, spec: str, reading: Reading) -> list[Example]:
    examples = []
    for part in [spec] if readers.is_data_set(spec) else map(str, readers.files_of(spec)):
        for where, fields in readers.records(part, reading, *_FIELDS):
            try:
                examples.append((where, benchmark.read(fields, Path(part).name)))
            except (KeyError, ValueError, TypeError, SyntaxError, AttributeError) as error:
                cause = (
                    f"it has no field {error}" if isinstance(error, KeyError) else describe(error)
                )
                raise InputError(
                    f"{where}: not an example of this benchmark ({cause}); check --data"
                ) from error
    if not examples:
        raise InputError(f"{spec} has no examples; check --data")
    return examples


def limited(examples: list[Example], limit: int | None) -> list[Example]:
    """Returns the first `limit` examples, taken from each subject in turn."""
    if limit is None:
        return examples
    seen = collections.defaultdict(itertools.count)  # type: ignore[var-annotated]
    ranks = [next(seen[fields.get("subject")]) for _, fields in examples]
    return [examples[i] for i in sorted(sorted(range(len(ranks)), key=ranks.__getitem__)[:limit])]


def with_shots(
    benchmark: Benchmark, examples: list[Example], pool: list[Example], shots: int, template: str
) -> list[Record]:
    """Builds the prompts. An example's shots are the first others of its subject in `pool`."""

    def filled(text: str, fields: dict[str, Any]) -> str:
        with explained("cannot fill --template", f"write it as {benchmark.template!r} is"):
            return text.format_map(
                {k: str(v) for k, v in fields.items() if k not in ("answer", "solution")}
            )

    by_subject, records = collections.defaultdict(list), []
    for _, fields in pool:
        by_subject[fields.get("subject")].append(fields)
    for where, fields in examples:
        others = (each for each in by_subject[fields.get("subject")] if each != fields)
        shown = list(itertools.islice(others, shots))
        if len(shown) < shots:
            raise InputError(f"{where}: only {len(shown)} examples can be its shots; lower --shots")
        solved = "".join(f"{filled(template, each)}{each['solution']}\n\n" for each in shown)
        prompt = filled(benchmark.preamble, fields) + solved + filled(template, fields)
        records.append(Record(prompt, fields, where))
    return records
