"""Generates text, fills gaps or solves puzzles with a trained model."""

import argparse
import json
import sys
from collections.abc import Sequence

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
from mdlm.errors import InputError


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
    add("--max_gap", type=count, help="the most tokens in a <mask:?> (default: 16)")
    add("--revise", action="store_true", help="the prompts are drafts, to be repaired")
    add("--num_samples", type=count, default=1, help="samples for each prompt, or with no prompt")
    add_length_flags(parser)
    add_control_flags(parser)
    add("--output", help="a JSON Lines file for the results, in place of stdout")
    add("--trace", help="an HTML file that plays the first generation, step by step")
    add("--live", action="store_true", help="play the first generation in the terminal")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = _parser().parse_with_overrides(argv)
    with job_on_mesh(flags, overrides):
        _sample(flags, overrides)


def _sample(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    from mdlm import generation
    from mdlm.cli import printing
    from mdlm.config import parse_values
    from mdlm.data.files import Record, check_output, write_file
    from mdlm.trace.watch import watch

    controls = read_controls(flags)
    model = load_model(flags, inputs=[flags.input, flags.json_schema])
    settings = parse_values(overrides)
    sampler = generation.make_sampler(model, flags.config, settings, revise=flags.revise)
    infill = flags.infill is not None
    if flags.input is not None:
        records = generation.read_prompts(model, flags.input, flags.encoding or "utf-8")
    else:
        where, prompt = ("--infill", flags.infill) if infill else ("--prompt", flags.prompt)
        records = [Record(generation.empty_prompt(model) if prompt is None else prompt, {}, where)]
    records = [record for record in records for _ in range(flags.num_samples)]
    templates = generation.make_templates(
        model,
        records,
        infill=infill,
        revise=flags.revise,
        chat=flags.chat,
        max_tokens=flags.max_tokens,
        max_gap=flags.max_gap,
        negative_prompt=controls.negative_prompt,
    )
    decoder = generation.make_decoder(model, sampler, flags.stop, flags.seed, controls)

    if flags.trace:
        if not flags.trace.lower().endswith((".html", ".htm")):
            raise InputError(
                f"a trace is a web page, and --trace is {flags.trace}; end it in .html"
            )
        check_output(flags.trace, [flags.input, flags.output])
    if flags.trace or flags.live:
        title = flags.config or model.config.sampler.name
        grid = model.config.data.kind == "sudoku"
        watch(decoder, templates[0], title, grid=grid, page=flags.trace, live=flags.live)

    if len(templates) == 1 and not flags.output:
        results = [printing.stream(decoder, templates[0])]
    else:
        results = printing.in_batches(decoder, templates, flags.batch_size, echo=not flags.output)
    if flags.output:
        lines = (
            json.dumps(g.to_json(r.fields), default=str)
            for g, r in zip(results, records, strict=True)
        )
        write_file(flags.output, "".join(line + "\n" for line in lines))
    passes = sum(result.passes for result in results) / len(results)
    note = f", with the approximate {sampler.cache} cache" * sampler.approximate
    print(f"{len(results)} generated, {passes:.1f} passes each{note}", file=sys.stderr)
