"""Trains a model. The same command line again resumes it."""

import argparse
import importlib
import json
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from mdlm.cli.common import (
    Parser,
    add_dry_run_flags,
    add_job_flags,
    add_precision_flags,
    check_dry_run_flags,
    count,
    job,
    one_line_errors,
)
from mdlm.cli.process import split_cpu_in_two
from mdlm.configs import recipe_names
from mdlm.core.errors import InputError
from mdlm.core.progress import escaped


def _recipes() -> str:
    lines = []
    for name in recipe_names():
        variants = importlib.import_module(f"mdlm.configs.{name}").VARIANTS
        line = f"{name:13}{' '.join(f':{variant}' for variant in variants)}"
        lines.append(textwrap.fill(line, 80, initial_indent="  ", subsequent_indent=" " * 15))
    return "\n".join(lines)


def _parser() -> Parser:
    parser = Parser(
        description=__doc__,
        epilog=f"Set any field as in --config.train.steps=500.\n\nrecipes:\n{_recipes()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--config", help="a recipe or FILE.py, then any :variant (default: the run's own)")
    add("--workdir", help="the run folder, which may be at gs://")
    add("--print_config", action="store_true", help="print every field's value, and exit")
    add("--profile", action="store_true", help="trace three steps into the run's tensorboard/")
    add_precision_flags(parser, quantize=False)
    add_dry_run_flags(parser, "parameters, bytes and FLOPs")
    add("--vocab_size", type=count, help="in a dry run, in place of the tokenizer's")
    add_job_flags(parser)
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = _parser().parse_with_overrides(argv)
    check_dry_run_flags(flags, "vocab_size")
    overrides |= {"model.dtype": flags.dtype} if flags.dtype else {}
    if not (flags.dry_run or flags.print_config or flags.workdir):
        raise InputError("a run needs a folder; name one with --workdir")

    from mdlm.core.config import flatten
    from mdlm.core.paths import location
    from mdlm.parallel.chips import simulated_devices
    from mdlm.training.dry_run import plan
    from mdlm.training.loop import train
    from mdlm.training.recipe import load_recipe

    workdir = location(flags.workdir) if flags.workdir else None
    config = load_recipe(flags.config, overrides, workdir)
    if flags.print_config:
        print("\n".join(f"{field} = {json.dumps(x)}" for field, x in flatten(config).items()))
        return
    if _gains_by_two_devices(config) and not (flags.dry_run or flags.coordinator):
        split_cpu_in_two()
    with job(flags, "" if flags.devices or flags.chip else config.mesh.cluster, preemptible=True):
        if flags.dry_run or workdir is None:
            print(plan(config, flags.vocab_size, simulated_devices(flags.chip, flags.devices)))
            return
        step = train(config, workdir, flags.profile)
        if step < config.train.steps:
            sys.exit(f"Stopped and saved at step {step}. The same command resumes.")
        print(escaped(f"{flags.workdir} is trained to step {step}."))
        print(escaped(_validation_summary(workdir)), end="")


def _gains_by_two_devices(config: Any) -> bool:
    """Returns whether a run trains a narrow model from scratch, on batches that can be halved."""
    from mdlm.model.config import NARROW

    even = config.train.batch_size % (2 * max(config.train.accumulation, 1)) == 0
    other = config.init or config.teacher or config.mesh.cluster or config.mesh.fsdp != 1
    return even and config.model.width <= NARROW and not other and config.mesh.tensor == 1


def _validation_summary(workdir: Any) -> str:
    from mdlm.checkpoints.metrics import SIGNS, best_line, best_metric, read_metrics
    from mdlm.checkpoints.run_folder import Run

    lines = read_metrics(run := Run.read(workdir))
    last, metric = lines[-1] if lines else {}, best_metric(run, lines)
    summary = "".join(f"{name}: {last[name]:.4g}\n" for name in SIGNS if name in last)
    if metric and (best := best_line(lines, metric)) and best is not last:
        summary += (
            f"The best {metric} was {best[metric]:.4g}, at step {best['step']} (--step=best).\n"
        )
    return summary
