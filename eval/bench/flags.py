"""The command's flags and cases. This imports nothing heavy, so that `--help` is quick."""

import argparse

from mdlm.cli.common import add_precision_flags, count

BUILT_IN = (
    *("sampling_small", "sampling_modernbert", "equal_quality", "less", "refill", "ar_smollm2"),
    *("llama_cpp", "bfloat16", "start", "serving"),
    *("training", "input_wait", "overhead", "memory", "mfu", "stream"),
)
# The cases for a --checkpoint.
OWN = "sampling", "ar", "equal_quality", "less", "refill", "overhead", "serving"


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"Cases: {', '.join(BUILT_IN)}. With --checkpoint: {', '.join(OWN)}."
    add = parser.add_argument
    add("--cases", help="as in training,refill (default: all)")
    add("--repeats", type=count, default=3, help="timings of each side (default: 3)")
    add_precision_flags(parser, quantize=False)
    add("--no_compile", action="store_true", help="leave out the peers' torch.compile modes")
    add("--checkpoint", help="your own model: a run folder, a Hugging Face folder, or hf:NAME")
    add("--input", help="your own prompts for it: one a line, JSON Lines or CSV")
    add("--encoding", help="of that file (default: utf-8)")
    add("--columns", help="its names for the standard fields, as in prompt=query")
    add("--output", help="a JSON file for the report; the plot goes beside it")
