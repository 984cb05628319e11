"""Chooses the cases, runs them, and writes the report after each."""

import argparse
import dataclasses
import gc
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib import metadata, util

import jax

from mdlm.cli.common import load_model
from mdlm.cli.process import split_cpu_in_two
from mdlm.core.cpu import cpu_name
from mdlm.core.errors import InputError, describe, suggest
from mdlm.core.progress import escaped, say
from mdlm.core.writing import check_output, write_file
from mdlm.data.files import Reading
from mdlm.eval.bench import precisions, puzzles, serving, starts, text, training
from mdlm.eval.bench.flags import BUILT_IN, OWN
from mdlm.eval.bench.report import bench_plot, bench_table
from mdlm.eval.bench.setup import Setup, Skipped, without_weights
from mdlm.eval.bench.timing import CORES, Result
from mdlm.eval.provenance import provenance
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.templates import make_templates
from mdlm.model import native
from mdlm.sampling.denoiser import abilities, noise

CASES: dict[str, Callable[[Setup], Result]] = {
    **{"sampling_small": text.sampling_small, "overhead": text.overhead, "stream": text.stream},
    **dict.fromkeys(["sampling", "sampling_modernbert"], text.sampling),
    **dict.fromkeys(["ar", "ar_smollm2"], text.ar),
    **{"equal_quality": puzzles.equal_quality, "less": puzzles.less, "refill": puzzles.refill},
    **{"training": training.training, "input_wait": training.input_wait},
    **{"memory": training.memory, "mfu": training.mfu, "start": starts.start},
    **{"llama_cpp": precisions.llama_cpp, "bfloat16": precisions.bfloat16},
    "serving": serving.serving,
}
_WITH_PEERS = "sampling", "ar", "equal_quality", "training"  # Prefixes of case names.
_PEERS = "torch", "transformers", "diffusers"


def bench(flags: argparse.Namespace) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers share the GPU.
    split_cpu_in_two()  # As `train.py` does. Sampling uses the first device, with all cores.
    if flags.input and not flags.checkpoint:
        raise InputError("the built-in cases have their own prompts; give --input a --checkpoint")
    for path in filter(None, [flags.output, _plot_path(flags.output)]):
        check_output(path, [flags.input])
    plain = dict.fromkeys(["step", "weights", "mesh", "quantize", "drafter"])
    plain |= dict.fromkeys(["chat_template", "chat_template_kwargs"])
    own = load_model(argparse.Namespace(**vars(flags), **plain), []) if flags.checkpoint else None
    records = []
    if own and flags.input:
        reading = Reading(flags.encoding or "utf-8", flags.columns or "")
        records = [*own.description.task.read_prompts(flags.input, reading)]
    if own:
        make_templates(own.description, records)  # Refuses a bad prompt now.
    setup = Setup(repeats=flags.repeats, compiled=not flags.no_compile, own=own, records=records)
    setup = dataclasses.replace(setup, dtype=flags.dtype)
    report = run_cases(_chosen(flags.cases, own), setup, flags.output)
    if failed := [name for name, case in report["cases"].items() if "failed" in case]:
        sys.exit(f"failed: {', '.join(failed)}")


def _chosen(asked: str | None, own: LanguageModel | None) -> list[str]:
    known = _fitting(own) if own else BUILT_IN
    names = [*dict.fromkeys(map(str.strip, asked.split(",")))] if asked else [*known]
    for name in names:
        if name not in known:
            cause = "is not for this model" if own else "needs a --checkpoint"
            cause = cause if name in CASES else "is unknown"
            raise InputError(f"the case {name!r} {cause}; {suggest(name, known)}")
        if name.startswith(_WITH_PEERS) and not all(map(util.find_spec, _PEERS)):
            raise InputError(
                f"the case {name} needs the PyTorch peers; pip install 'mdlm[bench]', or name "
                "--cases without a peer"
            )
    return names


def _fitting(model: LanguageModel) -> Sequence[str]:
    able, grids = abilities(model.denoiser), model.description.task.fills_blanks
    masks = noise(model.denoiser) == "mask"
    whole = masks and not grids and "blocks" not in able
    fits = {"sampling": whole, "overhead": whole and "shadows" in able, "refill": True}
    fits |= {"ar": "next_token" in able and not grids, "serving": not grids}
    return [name for name in OWN if fits.get(name, grids and masks)]


def run_cases(names: Sequence[str], setup: Setup, output: str | None) -> Result:
    report = provenance(setup.own or without_weights(setup.recipe("text", text.SMALL), 258))
    report["versions"] |= {name: metadata.version(name) for name in _PEERS if util.find_spec(name)}
    if util.find_spec("llama_cpp"):
        report["versions"]["llama-cpp-python"] = metadata.version("llama-cpp-python")
    report |= {"cpu": cpu_name(), "kernels": jax.default_backend() == "cpu" and native.available()}
    report |= {"backend": jax.default_backend(), "cores": CORES, "repeats": setup.repeats}
    report |= {"torch_compile": setup.compiled, "ratios": {}, "cases": {}}
    try:
        for number, name in enumerate(names, 1):
            print(f"{name} ({number} of {len(names)})", file=sys.stderr)
            case = report["cases"][name] = _outcome(name, setup)
            if "races" in case and "figures" not in case:
                report["ratios"][name] = min(race["ratio"] for race in case["races"])
                report["ratios"] |= case.pop("ratios", {})
            if output:
                write_file(output, json.dumps(report, indent=1) + "\n")
            if (path := _plot_path(output)) and (plot := bench_plot(report)):
                write_file(path, plot)
            gc.collect()  # Frees the last case's weights.
    finally:
        print(escaped(bench_table(report)))
    return report


def _outcome(name: str, setup: Setup) -> Result:
    if name in ("mfu", "stream") and jax.default_backend() == "cpu":
        return {"skipped": "it needs a GPU or a TPU"}
    if name == "llama_cpp" and not all(map(util.find_spec, ["gguf", "llama_cpp"])):
        return {"skipped": "it needs llama.cpp; pip install 'mdlm[llama-cpp]'"}
    if name == "serving" and not all(map(util.find_spec, ["fastapi", "uvicorn"])):
        return {"skipped": "it needs the server; pip install 'mdlm[serve]'"}
    try:
        return CASES[name](setup)
    except Skipped as reason:
        return {"skipped": str(reason)}
    except Exception as error:  # Such as a failed download, memory or peer. Other cases still run.
        why = str(error) if isinstance(error, InputError) else describe(error)
        say(f"  failed: {why}")
        return {"failed": why}


def _plot_path(output: str | None) -> str | None:
    return f"{output[:-5]}.png" if output and output.endswith(".json") else None
