"""Compares samplers or runs, chooses a sampler, measures likelihood or speed, checks a machine."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mdlm.cli.common import job_on_mesh, load_model, one_line_errors
from mdlm.cli.controls import read_controls
from mdlm.cli.process import keep_freed_memory
from mdlm.core.errors import InputError
from mdlm.core.progress import escaped, say
from mdlm.eval.flags import make_parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = make_parser(__doc__).parse_with_overrides(argv)
    if alone := {"bench": _bench, "check": _check, "compare": _compare}.get(flags.command):
        alone(flags, overrides)  # These run in one process, and choose any mesh themselves.
        return
    commands = {"score": _score, "calibrate": _calibrate, "likelihood": _likelihood}
    with job_on_mesh(flags, overrides):
        commands[flags.command](flags, overrides)


def _score(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    from mdlm.core.paths import in_bucket
    from mdlm.core.writing import check_output, write_file
    from mdlm.eval.baseline import Baseline
    from mdlm.eval.entries import against, of_rounds, parse_entries
    from mdlm.eval.journal import Journal
    from mdlm.eval.plot import quality_plot
    from mdlm.eval.score import Request, score_samplers
    from mdlm.eval.table import score_table
    from mdlm.eval.tasks import TaskOptions, load_task
    from mdlm.inference.generation import default_sampler
    from mdlm.inference.loading import load

    if flags.rounds and flags.samplers:
        raise InputError("each round has its own sampler; leave out --samplers or --rounds")
    beside = flags.output and Path(flags.output).suffix == ".json"
    plot = flags.plot or (flags.output.removesuffix(".json") + ".png" if beside else None)
    if plot:
        if not plot.lower().endswith(".png"):
            raise InputError(f"the plot is a PNG, and --plot is {plot}; end it in .png")
        check_output(plot, [*_task_files(flags), flags.output])
    flags.controls = read_controls(flags)
    others = flags.judge, flags.json_schema, flags.baseline, *flags.against
    model = load_model(flags, inputs=[*_task_files(flags), *others])
    task, shared = (
        load_task(model, _from_flags(TaskOptions, flags)),
        _settings(flags, overrides, model),
    )
    steered = flags.controls != type(flags.controls)(ban=[])
    if task.choices and (flags.samplers or flags.rounds or overrides or steered):
        raise InputError(
            f"{flags.task} takes the likeliest choice; leave out samplers and their settings"
        )
    samplers = flags.samplers or default_sampler(model)
    own = (
        of_rounds(model, shared)
        if flags.rounds
        else parse_entries(samplers, model, shared, flags.revise)
    )
    own = [own[0]._replace(name="likelihood", series="likelihood")] if task.choices else own
    alike = {"mesh": flags.mesh, "dtype": flags.dtype, "quantize": flags.quantize}
    entries = against(own, [load(path, **alike) for path in flags.against])
    names = [entry.name for entry in entries[-len(own) :]]
    baseline = (
        None if flags.baseline is None else Baseline(flags.baseline, task, names, flags.encoding)
    )
    journal = Journal(
        Path(f"{flags.output}.partial") if beside and not in_bucket(flags.output) else None
    )
    report = score_samplers(model, task, entries, _from_flags(Request, flags), journal)
    results = report["samplers"][-len(own) :]
    if baseline:
        for result in results:
            result["baseline"] = baseline.compare(result)
    _publish(report, score_table(report), flags.output)
    journal.discard()
    if plot:
        write_file(plot, quality_plot(report))
    if failures := [*_failures(results, flags.min_score)]:
        sys.exit(escaped(f"failed: {'; '.join(failures)}"))


def _failures(results: Sequence[dict[str, Any]], least: float | None) -> Iterator[str]:
    for result in results:
        scores = f"{result['name']} scores {result['score']:.4g}"
        if least is not None and not result["score"] >= least:
            yield f"{scores}, below --min_score={least}"
        if (stored := result.get("baseline")) and stored["dropped"]:
            yield f"{scores}, a drop beyond noise from {stored['score']:.4g} in {stored['path']}"


def _calibrate(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    if not flags.tolerance >= 0:
        raise InputError(f"--tolerance is {flags.tolerance}; set it to 0 or more")

    from mdlm.checkpoints.hub import is_pretrained
    from mdlm.checkpoints.run_folder import AUTO, write_auto
    from mdlm.core.paths import location
    from mdlm.core.writing import check_output
    from mdlm.eval.calibrate import calibrate
    from mdlm.eval.score import Request
    from mdlm.eval.table import calibration_tables
    from mdlm.eval.tasks import TaskOptions, is_users_task, load_task

    if is_pretrained(flags.checkpoint):
        raise InputError("a pretrained model has no run folder to keep a choice in; use `score`")
    model = load_model(flags, inputs=_task_files(flags))
    check_output(location(flags.checkpoint) / AUTO)
    if flags.task == model.config.data.kind or is_users_task(flags.task):
        usual = 200 if model.description.task.reads_files else 1000
        flags.split, flags.limit = "validation", flags.limit or usual
    task, shared = (
        load_task(model, _from_flags(TaskOptions, flags)),
        _settings(flags, overrides, model),
    )
    if task.choices:
        raise InputError(f"{flags.task} uses no sampler; name a task that generates")
    report = calibrate(
        model,
        task,
        _from_flags(Request, flags),
        shared=shared,
        **_some(flags, "samplers", "tolerance", "cost"),
    )
    choice = report["chosen"] | {field: report[field] for field in ("task", "tolerance", "cost")}
    write_auto(location(flags.checkpoint), model.origin["step"], model.origin["weights"], choice)
    _publish(report, calibration_tables(report), flags.output)


def _likelihood(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    if overrides:
        raise InputError(f"the likelihood uses no sampler; leave out --config.{min(overrides)}")
    if flags.draws < 2:
        raise InputError("one draw gives no standard error; set --draws to 2 or more")

    from mdlm.eval.likelihood import measure_likelihood
    from mdlm.eval.table import likelihood_lines

    model = load_model(flags, inputs=[flags.data])
    reading = {
        k: v
        for k, v in _some(flags, "length", "skip_long", "encoding", "columns", "chat").items()
        if v
    }
    options = _some(flags, "draws", "seed", "batch_size")
    report = measure_likelihood(model, flags.data, reading=reading, **options)
    _publish(report, likelihood_lines(report), flags.output)


def _compare(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    if overrides:
        raise InputError(f"runs are compared as they are; leave out --config.{min(overrides)}")
    if not flags.plot.lower().endswith(".png"):
        raise InputError(f"the plot is a PNG, and --plot is {flags.plot}; end it in .png")

    from mdlm.checkpoints.run_folder import CONTENTS
    from mdlm.core.writing import check_output, write_file
    from mdlm.eval.compare import compare_runs, comparison_table, curves_plot

    for output in filter(None, (flags.plot, flags.output)):
        check_output(output, [Path(run, name) for run in flags.runs for name in CONTENTS])
    report = compare_runs(flags.runs, flags.metric)
    write_file(flags.plot, curves_plot(report))
    _publish(report, comparison_table(report), flags.output)
    say(f"The curves are in {flags.plot}.")


def _bench(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    if overrides:
        raise InputError(f"each case has its own settings; leave out --config.{min(overrides)}")

    keep_freed_memory()

    from mdlm.eval.bench.run import bench

    bench(flags)


def _check(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    if overrides:
        raise InputError(f"each check has its own settings; leave out --config.{min(overrides)}")

    keep_freed_memory()

    from mdlm.eval.check.run import check_machine

    check_machine(flags.only, flags.output)


def _settings(flags: argparse.Namespace, overrides: dict[str, str], model: Any) -> dict[str, Any]:
    """Returns the shared sampler settings, and fills unset flags from a benchmark's protocol."""
    from mdlm.core.config import parse_values
    from mdlm.eval.benchmarks.prompts import find

    if (found := find(flags.task)) is None:
        return parse_values(overrides)
    benchmark, protocol = found
    flags.max_tokens = flags.max_tokens or protocol.max_tokens
    flags.stop = flags.stop or ([] if flags.chat else list(benchmark.stop))
    own_blocks = {"block_size"} if model.config.model.block_size else set()
    settings = {k: v for k, v in protocol.settings.items() if k not in own_blocks}
    return {"temperature": 0.0, **settings, **parse_values(overrides)}


def _task_files(flags: argparse.Namespace) -> list[str | None]:
    """Returns the task's input files. A folder that is named like a built-in task is not one."""
    return [flags.task if Path(flags.task).is_file() else None, flags.data, flags.shots_from]


def _some(flags: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in names}


def _from_flags(kind: Any, flags: argparse.Namespace) -> Any:
    return kind(**_some(flags, *(f.name for f in dataclasses.fields(kind) if f.name in flags)))


def _publish(report: dict[str, Any], summary: str, output: str | None) -> None:
    from mdlm.core.writing import write_file
    from mdlm.model.config import describe_precision

    if output:
        write_file(output, json.dumps(report, indent=1) + "\n")
    print(escaped(summary))
    if "precision" in report:
        say(f"Computed in {describe_precision(report['precision'], report['quantize'])}.")
