"""Generates text, fills gaps or solves puzzles with a trained model."""

import argparse
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from mdlm.cli.common import (
    Parser,
    add_dry_run_flags,
    add_length_flags,
    add_model_flags,
    check_dry_run_flags,
    count,
    job_on_mesh,
    load_model,
    one_line_errors,
)
from mdlm.cli.controls import add_control_flags, read_controls
from mdlm.cli.process import collect_garbage_rarely, executables_folder
from mdlm.core.errors import InputError
from mdlm.core.progress import say


def _parser() -> Parser:
    parser = Parser(description=__doc__, epilog="Set any setting as in --config.temperature=0.8.")
    add_model_flags(parser)
    add = parser.add_argument
    add(
        "--config",
        help="a sampler[:variant], a stack A+B, auto or FILE.py (default: the checkpoint's own)",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="literal text to continue, or a puzzle")
    source.add_argument("--input", help="a prompt a line, or .jsonl or .csv with a `prompt` field")
    source.add_argument("--infill", help="text with gaps, marked <mask>, <mask:8> or <mask:?>")
    source.add_argument("--interactive", action="store_true", help="chat in the terminal")
    add("--max_gap", type=count, help="the most tokens in a <mask:?> (default: 16)")
    add("--revise", action="store_true", help="the prompts are drafts, to be repaired")
    add("--num_samples", type=count, default=1, help="samples for each prompt, or with no prompt")
    add_length_flags(parser)
    add_control_flags(parser)
    add("--output", help="a JSON Lines file for the results; an unfinished one is resumed")
    add("--trace", help="an HTML file that plays the first generation, step by step")
    add("--live", action="store_true", help="play the first generation in the terminal")
    add_dry_run_flags(parser, "the bytes that a device needs")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = _parser().parse_with_overrides(argv)
    check_dry_run_flags(flags)
    collect_garbage_rarely()
    with job_on_mesh(flags, overrides):
        if flags.interactive:
            from mdlm.cli.interactive import converse

            converse(flags, overrides)
        else:
            _sample(flags, overrides)


def _sample(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    from mdlm.cli import printing
    from mdlm.core.config import parse_values
    from mdlm.core.disk_buffer import DiskBuffer
    from mdlm.core.progress import progress
    from mdlm.core.writing import check_output
    from mdlm.data.files import Reading, Record
    from mdlm.inference.dry_run import plan
    from mdlm.inference.executables import Executables
    from mdlm.inference.generation import default_sampler, make_decoder, make_sampler
    from mdlm.inference.language_model import precision_of
    from mdlm.inference.templates import stream_templates
    from mdlm.inference.trace.watch import watch
    from mdlm.model.config import describe_precision
    from mdlm.parallel.chips import simulated_devices

    controls = read_controls(flags)
    devices = simulated_devices(flags.chip, flags.devices) if flags.dry_run else ()
    model = load_model(flags, [flags.input, flags.json_schema], dry_run_on=devices)
    settings = parse_values(overrides)
    sampler = make_sampler(model, flags.config, settings, revise=flags.revise)
    infill, task = flags.infill is not None, model.description.task
    given: Iterable[Record]
    if flags.input is not None:
        given = task.read_prompts(
            flags.input, Reading(flags.encoding or "utf-8", flags.columns or "", flags.chat)
        )
    else:
        where, prompt = ("--infill", flags.infill) if infill else ("--prompt", flags.prompt)
        given = [Record(task.empty_prompt if prompt is None else prompt, {}, where)]
    # All are read and checked before the first is run, and wait on disk.
    bar: Any = {"unit": "row", "leave": False, "delay": 2}
    records = DiskBuffer(
        x for x in progress(given, desc="Reading", **bar) for _ in range(flags.num_samples)
    )
    encoded = stream_templates(
        model.description,
        records,
        infill=infill,
        revise=flags.revise,
        chat=flags.chat,
        max_tokens=flags.max_tokens,
        max_gap=flags.max_gap,
        negative_prompt=controls.negative_prompt,
    )
    templates = DiskBuffer(progress(encoded, desc="Tokenizing", total=len(records), **bar))
    decoder = make_decoder(model, sampler, flags.stop, flags.seed, controls)
    decoder = dataclasses.replace(decoder, executables=Executables(executables_folder()))
    if flags.dry_run:
        print(plan(decoder, templates, flags.batch_size))
        return

    if flags.trace:
        if not flags.trace.lower().endswith((".html", ".htm")):
            raise InputError(
                f"a trace is a web page, and --trace is {flags.trace}; end it in .html"
            )
        check_output(flags.trace, [flags.input, flags.output])
    if flags.trace or flags.live:
        title = flags.config or default_sampler(model)
        grid = task.fills_blanks
        watch(decoder, next(iter(templates)), title, grid=grid, page=flags.trace, live=flags.live)

    work = decoder, templates, flags.batch_size
    if flags.output:
        passes = printing.save(*work, records=records, model=model, output=flags.output)
    else:
        passes = printing.show(*work)
    note = f", with the approximate {sampler.cache} cache" * sampler.approximate
    each, precision = passes / len(templates), describe_precision(**precision_of(model))
    say(f"{len(templates)} generated, {each:.1f} passes each{note}, in {precision}")
