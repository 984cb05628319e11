"""Compares samplers on a task, or measures a model's likelihood."""

import argparse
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
    load_model,
    one_line_errors,
)
from mdlm.errors import InputError


def _parser() -> Parser:
    parser = Parser(prog="mdlm-eval", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")

    score = commands.add_parser(
        "score",
        help="samplers side by side on the same examples",
        epilog="--config.temperature=0.8 and the like apply to every sampler.",
    )
    add_model_flags(score)
    add = score.add_argument
    add("--task", required=True, help="sudoku, or a file of prompts or puzzles")
    add("--scorer", help="exact (against the `answer` field), sudoku, or module:function")
    add("--samplers", help="as in less,confidence@steps=4/8/16,mine:rule (default: the recipe's)")
    add("--limit", type=count, help="how many examples (default: 500 grids, or the whole file)")
    add("--blanks", type=count, help="blank cells in a generated puzzle (default: 45 of 81)")
    add("--split", choices=["test", "validation"], help="of generated puzzles (default: test)")
    add_length_flags(score)
    add("--min_score", type=float, help="exit with status 1 if any sampler scores less")
    add("--output", help="a JSON file for the report")
    add("--plot", help="a PNG file for quality against passes (default: beside the report)")

    likelihood = commands.add_parser("likelihood", help="the bound, in bits per token and byte")
    add_model_flags(likelihood)
    add = likelihood.add_argument
    add("--data", help="a text file (default: what training held out)")
    add("--draws", type=count, default=16, help="maskings of each row (default: 16)")
    add("--output", help="a JSON file for the report")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = _parser().parse_with_overrides(argv)
    {"score": _score, "likelihood": _likelihood}[flags.command](flags, overrides)


def _score(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    from mdlm.config import parse_value
    from mdlm.data.files import check_output, write_file
    from mdlm.eval.entries import parse_entries
    from mdlm.eval.plot import quality_plot
    from mdlm.eval.score import score_samplers
    from mdlm.eval.table import score_table
    from mdlm.eval.tasks import load_task

    beside = flags.output and Path(flags.output).suffix == ".json"
    plot = flags.plot or (str(Path(flags.output).with_suffix(".png")) if beside else None)
    if plot:
        if not plot.lower().endswith(".png"):
            raise InputError(f"the plot is a PNG, and --plot is {plot}; end it in .png")
        check_output(plot, [flags.task, flags.output])
    model = load_model(flags, inputs=[flags.task])
    recipe = model.config.sampler.to_dict()
    settings = {name: parse_value(text) for name, text in overrides.items()}
    entries = parse_entries(flags.samplers or recipe["name"], recipe, settings)
    task = load_task(
        flags.task, model, **_some(flags, "scorer", "limit", "blanks", "split", "seed")
    )
    report = score_samplers(
        model, task, entries, **_some(flags, "max_tokens", "stop", "seed", "batch_size")
    )
    _publish(report, score_table(report), flags.output)
    if plot:
        write_file(plot, quality_plot(report))
    if flags.min_score is not None:
        below = [r for r in report["samplers"] if not r["score"] >= flags.min_score]
        if below:
            scores = ", ".join(f"{result['name']} scores {result['score']:.4g}" for result in below)
            sys.exit(f"failed: {scores}, below --min_score={flags.min_score}")


def _likelihood(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    if overrides:
        raise InputError(f"the likelihood uses no sampler; leave out --config.{min(overrides)}")
    if flags.draws < 2:
        raise InputError("one draw gives no standard error; set --draws to 2 or more")

    from mdlm.eval.likelihood import measure_likelihood
    from mdlm.eval.table import likelihood_lines

    model = load_model(flags, inputs=[flags.data])
    report = measure_likelihood(model, flags.data, **_some(flags, "draws", "seed", "batch_size"))
    _publish(report, likelihood_lines(report), flags.output)


def _some(flags: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in names}


def _publish(report: dict[str, Any], summary: str, output: str | None) -> None:
    from mdlm.data.files import write_file

    if output:
        write_file(output, json.dumps(report, indent=1) + "\n")
    print(summary)
