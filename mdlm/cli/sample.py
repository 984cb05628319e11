"""Generates text, fills gaps or solves puzzles with a trained model."""

import json
import sys
from collections.abc import Sequence

from mdlm.cli.common import (
    Parser,
    add_length_flags,
    add_model_flags,
    count,
    load_model,
    one_line_errors,
)


def _parser() -> Parser:
    parser = Parser(description=__doc__, epilog="Set any setting as in --config.temperature=0.8.")
    add_model_flags(parser)
    add = parser.add_argument
    add("--config", help="a sampler or FILE.py, then any :variant (default: the checkpoint's own)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", help="literal text to continue, or a puzzle")
    source.add_argument("--input", help="a prompt a line, or .jsonl or .csv with a `prompt` field")
    source.add_argument("--infill", help="text with gaps, marked <mask> or <mask:8>")
    add("--num_samples", type=count, default=1, help="samples for each prompt, or with no prompt")
    add_length_flags(parser)
    add("--output", help="a JSON Lines file for the results, in place of stdout")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = _parser().parse_with_overrides(argv)

    from tqdm import tqdm

    from mdlm.config import parse_value
    from mdlm.data.files import Record, write_file
    from mdlm.generation import empty_prompt, make_templates, read_prompts, run_batches
    from mdlm.samplers import resolve_sampler

    model = load_model(flags, inputs=[flags.input])
    settings = {name: parse_value(text) for name, text in overrides.items()}
    sampler = resolve_sampler(flags.config, model.config.sampler.to_dict(), settings)
    infill = flags.infill is not None
    if flags.input is not None:
        records = read_prompts(model, flags.input)
    else:
        where = "--infill" if infill else "--prompt"
        prompt = flags.infill if infill else flags.prompt
        records = [Record(empty_prompt(model) if prompt is None else prompt, {}, where)]
    records = [record for record in records for _ in range(flags.num_samples)]
    templates = make_templates(model, records, infill=infill, max_tokens=flags.max_tokens)

    results = []
    batches = run_batches(
        model, templates, sampler, stop=flags.stop, seed=flags.seed, batch_size=flags.batch_size
    )
    with tqdm(total=len(records), unit="row", leave=False, delay=0.1) as bar:
        for batch in batches:
            results += batch.generations
            bar.update(len(batch.generations))
            if not flags.output:
                tqdm.write("\n".join(generation.text for generation in batch.generations))
    if flags.output:
        lines = (json.dumps(g.to_json(r.fields)) for g, r in zip(results, records, strict=True))
        write_file(flags.output, "".join(line + "\n" for line in lines))
    passes = sum(generation.passes for generation in results) / len(results)
    print(f"{len(results)} generated, {passes:.1f} passes each", file=sys.stderr)
