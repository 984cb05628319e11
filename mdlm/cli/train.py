"""Trains a model. The same command line again resumes it."""

import sys
from collections.abc import Sequence

from mdlm.cli.common import (
    Parser,
    add_dry_run_flags,
    add_job_flags,
    check_dry_run_flags,
    count,
    job,
    one_line_errors,
)
from mdlm.core.errors import InputError


def _parser() -> Parser:
    parser = Parser(description=__doc__, epilog="Set any field as in --config.train.steps=500.")
    add = parser.add_argument
    add("--config", required=True, help="a recipe such as text, or FILE.py, then any :variant")
    add("--workdir", help="the run folder, which may be at gs://")
    add("--profile", action="store_true", help="trace three steps into the run's tensorboard/")
    add_dry_run_flags(parser, "parameters, bytes and FLOPs")
    add("--vocab_size", type=count, help="in a dry run, in place of the tokenizer's")
    add_job_flags(parser)
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = _parser().parse_with_overrides(argv)
    check_dry_run_flags(flags, "vocab_size")
    if not (flags.dry_run or flags.workdir):
        raise InputError("a run needs a folder; name one with --workdir")

    from mdlm.core.paths import location
    from mdlm.parallel.chips import simulated_devices
    from mdlm.training.dry_run import plan
    from mdlm.training.loop import train
    from mdlm.training.recipe import load_recipe

    workdir = location(flags.workdir) if flags.workdir else None
    config = load_recipe(flags.config, overrides, workdir)
    with job(flags, "" if flags.devices or flags.chip else config.mesh.cluster, preemptible=True):
        if flags.dry_run or workdir is None:
            print(plan(config, flags.vocab_size, simulated_devices(flags.chip, flags.devices)))
            return
        step = train(config, workdir, flags.profile)
        if step < config.train.steps:
            sys.exit(f"Stopped and saved at step {step}. The same command resumes.")
        print(f"{flags.workdir} is trained to step {step}.")
