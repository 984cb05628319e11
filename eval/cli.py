"""Compares samplers on a task, chooses one, or measures likelihood or speed."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mdlm.cli.common import (
    Parser,
    add_length_flags,
    add_model_flags,
    count,
    job_on_mesh,
    load_model,
    one_line_errors,
)
from mdlm.cli.controls import add_control_flags, read_controls
from mdlm.cli.process import keep_freed_memory
from mdlm.errors import InputError
from mdlm.eval.bench.flags import add_bench_flags


def _span(text: str) -> tuple[int, int]:
    low, _, high = text.partition("-")
    if not (low + high).isdecimal() or not low or int(low) > int(high or low):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count or a range such as 4-20")
    return int(low), int(high or low)


def _shots(text: str) -> int:
    return 0 if text == "0" else count(text)


def _add_task_flags(parser: argparse.ArgumentParser, samplers: str, limit: str) -> None:
    parser.epilog = "--config.temperature=0.8 and the like apply to every sampler."
    add_model_flags(parser)
    add = parser.add_argument
    add(
        "--task",
        required=True,
        help="sudoku, arithmetic, text (held-out prompts), empty (no prompt), a file, or "
        "gsm8k, humaneval or mmlu with any :llada, :dream or :less",
    )
    add("--scorer", help="exact (against `answer`), sudoku, sudoku_units, or module:function")
    add("--samplers", help=f"as in less+asrd,confidence@steps=4/8,mine:rule (default: {samplers})")
    add("--limit", type=count, help=f"how many examples (default: {limit}, or the whole file)")
    add("--blanks", type=count, help="blank cells in a generated puzzle (default: 45 of 81)")
    add("--data", help="a benchmark's file, folder, glob or hf:NAME (default: its standard source)")
    add("--shots", type=_shots, help="solved examples before each of a benchmark's")
    add("--shots_from", help="their source (default: the standard one, or the rest of --data)")
    add("--template", help="a benchmark's prompt, as in 'Q: {question}\\nA:'")
    add("--run_code", action="store_true", help="let humaneval run generated code on this machine")
    add_length_flags(parser)
    add("--output", help="a JSON file for the report")


def _parser() -> Parser:
    parser = Parser(prog="mdlm-eval", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")

    score = commands.add_parser("score", help="samplers side by side on the same examples")
    _add_task_flags(score, samplers="the recipe's", limit="500 grids, 100 prompts")
    add_control_flags(score)
    add = score.add_argument
    add("--split", choices=["test", "validation"], help="of a built-in task (default: test)")
    add("--judge", help="a model whose likelihood of each continuation is its score")
    add("--num_samples", type=count, default=1, help="of each example, for pass@k (default: 1)")
    add("--revise", action="store_true", help="the prompts are drafts, to be repaired")
    add("--wrong", type=_span, help="wrong cells in a generated draft (default: 4-20 of 81)")
    add("--rounds", action="store_true", help="each round of a distillation, by its own sampler")
    add("--against", action="append", default=[], help="a run folder to compare with; may repeat")
    add("--min_score", type=float, help="exit with status 1 if any sampler scores less")
    add("--plot", help="a PNG file for quality against cost (default: beside the report)")

    calibrate = commands.add_parser("calibrate", help="choose the sampler for --config=auto")
    _add_task_flags(calibrate, samplers="sweeps of all that fit", limit="1,000 grids, 200 prompts")
    add = calibrate.add_argument
    add("--tolerance", type=float, default=0.01, help="the score that may be lost (default: 0.01)")
    add(
        "--cost",
        choices=["passes", "positions", "seconds"],
        default="positions",
        help="what to save (default: positions)",
    )

    likelihood = commands.add_parser("likelihood", help="in bits per token and byte, or a bound")
    add_model_flags(likelihood)
    add = likelihood.add_argument
    add("--data", help="text, or prompts with responses (default: what training held out)")
    add("--length", type=count, help="of a row of --data (default: the model's; pretrained, 1,024)")
    add("--skip_long", action="store_true", help="leave out and count pairs that are longer")
    add("--draws", type=count, default=16, help="noisings of each row (default: 16)")
    add("--output", help="a JSON file for the report")

    add_bench_flags(commands.add_parser("bench", help="speed, beside PyTorch peers"))
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = _parser().parse_with_overrides(argv)
    if flags.command == "bench":  # It runs in one process, on no mesh of the user's.
        _bench(flags, overrides)
        return
    commands = {"score": _score, "calibrate": _calibrate, "likelihood": _likelihood}
    with job_on_mesh(flags, overrides):
        commands[flags.command](flags, overrides)


def _score(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    from mdlm.data.files import check_output, write_file
    from mdlm.eval.entries import against, of_rounds, parse_entries
    from mdlm.eval.journal import Journal
    from mdlm.eval.plot import quality_plot
    from mdlm.eval.score import Request, score_samplers
    from mdlm.eval.table import score_table
    from mdlm.eval.tasks import TaskOptions, load_task
    from mdlm.folders import in_bucket
    from mdlm.loading import load

    if flags.rounds and flags.samplers:
        raise InputError("each round has its own sampler; leave out --samplers or --rounds")
    beside = flags.output and Path(flags.output).suffix == ".json"
    plot = flags.plot or (flags.output.removesuffix(".json") + ".png" if beside else None)
    if plot:
        if not plot.lower().endswith(".png"):
            raise InputError(f"the plot is a PNG, and --plot is {plot}; end it in .png")
        check_output(plot, [flags.task, flags.output])
    if flags.output:
        check_output(flags.output, [flags.data, flags.shots_from])
    flags.controls = read_controls(flags)
    model = load_model(flags, inputs=[flags.task, flags.judge, flags.json_schema, *flags.against])
    task, shared = (
        load_task(model, _from_flags(TaskOptions, flags)),
        _settings(flags, overrides, model),
    )
    steered = flags.controls != type(flags.controls)(ban=[])
    if task.choices and (flags.samplers or flags.rounds or overrides or steered):
        raise InputError(
            f"{flags.task} takes the likeliest choice; leave out samplers and their settings"
        )
    samplers = flags.samplers or model.config.sampler.name
    own = (
        of_rounds(model, shared)
        if flags.rounds
        else parse_entries(samplers, model, shared, flags.revise)
    )
    own = [own[0]._replace(name="likelihood", series="likelihood")] if task.choices else own
    entries = against(own, [load(path, mesh=flags.mesh) for path in flags.against])
    journal = Journal(
        Path(f"{flags.output}.partial") if beside and not in_bucket(flags.output) else None
    )
    report = score_samplers(model, task, entries, _from_flags(Request, flags), journal)
    _publish(report, score_table(report), flags.output)
    journal.discard()
    if plot:
        write_file(plot, quality_plot(report))
    if flags.min_score is not None:
        below = [r for r in report["samplers"][-len(own) :] if not r["score"] >= flags.min_score]
        if below:
            scores = ", ".join(f"{result['name']} scores {result['score']:.4g}" for result in below)
            sys.exit(f"failed: {scores}, below --min_score={flags.min_score}")


def _calibrate(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    if not flags.tolerance >= 0:
        raise InputError(f"--tolerance is {flags.tolerance}; set it to 0 or more")

    from mdlm.data.files import check_output
    from mdlm.eval.calibrate import calibrate
    from mdlm.eval.score import Request
    from mdlm.eval.table import calibration_tables
    from mdlm.eval.tasks import TaskOptions, load_task
    from mdlm.folders import location
    from mdlm.hub import is_pretrained
    from mdlm.training.run_folder import AUTO, write_auto

    if is_pretrained(flags.checkpoint):
        raise InputError("a pretrained model has no run folder to keep a choice in; use `score`")
    model = load_model(flags, inputs=[flags.task, flags.data])
    check_output(location(flags.checkpoint) / AUTO)
    if usual := {"sudoku": 1000, "arithmetic": 1000, "text": 200}.get(flags.task):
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
        k: v for k, v in _some(flags, "length", "skip_long", "encoding", "chat").items() if v
    }
    options = _some(flags, "draws", "seed", "batch_size")
    report = measure_likelihood(model, flags.data, reading=reading, **options)
    _publish(report, likelihood_lines(report), flags.output)


def _bench(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    if overrides:
        raise InputError(f"each case has its own settings; leave out --config.{min(overrides)}")

    keep_freed_memory()

    from mdlm.eval.bench.run import bench

    bench(flags)


def _settings(flags: argparse.Namespace, overrides: dict[str, str], model: Any) -> dict[str, Any]:
    """For every sampler. A benchmark's protocol gives some, and fills in the flags left out."""
    from mdlm.config import parse_values
    from mdlm.eval.benchmarks.prompts import find

    if (found := find(flags.task)) is None:
        return parse_values(overrides)
    benchmark, protocol = found
    flags.max_tokens = flags.max_tokens or protocol.max_tokens
    flags.stop = flags.stop or ([] if flags.chat else list(benchmark.stop))
    own_blocks = {"block_size"} if model.config.model.block_size else set()
    settings = {k: v for k, v in protocol.settings.items() if k not in own_blocks}
    return {"temperature": 0.0, **settings, **parse_values(overrides)}


def _some(flags: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in names}


def _from_flags(kind: Any, flags: argparse.Namespace) -> Any:
    return kind(**_some(flags, *(f.name for f in dataclasses.fields(kind) if f.name in flags)))


def _publish(report: dict[str, Any], summary: str, output: str | None) -> None:
    from mdlm.data.files import write_file

    if output:
        write_file(output, json.dumps(report, indent=1) + "\n")
    print(summary)
