"""The flags of `mdlm-eval`. This imports nothing heavy, so that `--help` is quick."""

import argparse

from mdlm.cli.common import Parser, add_length_flags, add_model_flags, count
from mdlm.cli.controls import add_control_flags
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
        help="sudoku, arithmetic, text (held-out prompts), empty (no prompt), a file, your own "
        "task as FILE.py:Name, or gsm8k, humaneval or mmlu with any :llada, :dream or :less",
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


def make_parser(description: str) -> Parser:
    parser = Parser(prog="mdlm-eval", description=description)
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
    add("--baseline", help="a stored report: exit with status 1 on a drop from it beyond noise")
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

    add = commands.add_parser("compare", help="training runs side by side").add_argument
    add("runs", nargs="+", metavar="RUN", help="run folders")
    add("--metric", help="the validation metric to rank by (default: the runs' own)")
    add("--plot", default="compare.png", help="a PNG file for the curves (default: compare.png)")
    add("--output", help="a JSON file for the report")

    add_bench_flags(commands.add_parser("bench", help="speed, beside PyTorch peers"))

    check = commands.add_parser("check", help="test and time mdlm on this machine's devices")
    add = check.add_argument
    add("--only", help="groups or checks, as in attention,samplers/less (default: all)")
    add("--output", help="a JSON file for the report, which is safe to attach to a bug report")
    return parser
