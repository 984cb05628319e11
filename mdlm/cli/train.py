"""Trains a model. The same command line again resumes it."""

import sys
from collections.abc import Sequence
from pathlib import Path

from mdlm.cli.common import Parser, one_line_errors


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__, epilog="Set any field as in --config.train.steps=500.")
    parser.add_argument(
        "--config",
        required=True,
        help="a recipe such as text or sudoku, or FILE.py, then any :variant",
    )
    parser.add_argument("--workdir", required=True, type=Path, help="the run folder")
    flags, overrides = parser.parse_with_overrides(argv)

    from mdlm.training.loop import train
    from mdlm.training.recipe import load_recipe

    config = load_recipe(flags.config, overrides, flags.workdir)
    step = train(config, flags.workdir)
    if step < config.train.steps:
        sys.exit(f"Stopped and saved at step {step}. The same command resumes.")
    print(f"{flags.workdir} is trained to step {step}.")
