"""Runs the checks one by one, and keeps the report up to date."""

import gc
import itertools
import json
import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Mapping
from multiprocessing.pool import ThreadPool

import jax

from mdlm.core.errors import InputError, explained, suggest
from mdlm.core.writing import check_output, is_stream, write_file
from mdlm.eval.bench.setup import Skipped
from mdlm.eval.bench.timing import Result
from mdlm.eval.check import attention, precision, samplers, speed, training
from mdlm.eval.check.machine import describe_machine, redact
from mdlm.eval.check.outcome import Check, CheckFailed

# A faulty GPU kernel can break the rest of the process, so those that use none come first.
GROUPS = {
    "training": training,
    "samplers": samplers,
    "precision": precision,
    "attention": attention,
    "speed": speed,
}
_ALONE = "training/", "speed/"  # The first handles signals, and the second is timed.


def check_machine(only: str | None, output: str | None) -> None:
    """Exits with status 1 if a check fails. `only` names groups or checks, parted by commas."""
    if output:
        check_output(output)
    with explained("JAX cannot start", "install the build of JAX for this device and driver"):
        hosts = jax.process_count()
    if hosts > 1:
        raise InputError(f"the check is for one host, and this pod has {hosts}; use a single host")
    report = run_checks(select(only), output)
    counts = Counter(result["status"] for result in report["checks"].values())
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    print(f"{summary} on {report['devices']} x {report['device']}, in {report['seconds']:.0f} s")
    if failed := [name for name, x in report["checks"].items() if x["status"] == "failed"]:
        sys.exit(f"failed: {', '.join(failed)}")


def select(only: str | None) -> dict[str, Check]:
    checks = {
        f"{group}/{name}": check
        for group, module in GROUPS.items()
        for name, check in module.checks().items()
    }
    prefixes = [f"{word.strip(' /')}/" for word in only.split(",")] if only else [""]
    for prefix in prefixes:
        if not any(f"{name}/".startswith(prefix) for name in checks):
            known = [name for name in checks if name.startswith(prefix.partition("/")[0] + "/")]
            fix = suggest(prefix[:-1], known or GROUPS)
            raise InputError(f"--only names {prefix[:-1]!r}, which is no check here; {fix}")
    return {name: check for name, check in checks.items() if f"{name}/".startswith((*prefixes,))}


def run_checks(checks: Mapping[str, Check], output: str | None) -> Result:
    """The report is written before each check too, so that it shows where a process crashed."""
    began, results = time.perf_counter(), {name: {"status": "not run"} for name in checks}
    report = describe_machine() | {"passed": False, "seconds": 0.0, "checks": results}
    print(f"Checking {report['devices']} x {report['device']} ({report['backend']})", flush=True)
    lock = threading.Lock()

    def run(name: str) -> None:
        with lock:
            results[name] = {"status": "started"}
            if output and not is_stream(output):
                write_file(output, json.dumps(report, indent=1) + "\n")
        outcome = _outcome(checks[name])
        with lock:
            results[name], report["seconds"] = outcome, time.perf_counter() - began
            print(_line(name, outcome), flush=True)

    # Compiling takes most of the time, and only one core. An accelerator's checks stay in turn.
    one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    for alone, names in itertools.groupby(checks, lambda name: name.startswith(_ALONE)):
        if alone or not one_cpu:
            for name in names:
                run(name)
        else:
            with ThreadPool(min(os.cpu_count() or 1, 4)) as pool:
                pool.map(run, list(names), chunksize=1)
    report["passed"] = all(result["status"] != "failed" for result in results.values())
    if output:
        write_file(output, json.dumps(report, indent=1) + "\n")
    return report


def _outcome(check: Check) -> Result:
    began = time.perf_counter()
    result: Result
    try:
        result = {"status": "passed", "figures": check()}
    except Skipped as reason:
        result = {"status": "skipped", "reason": str(reason)}
    except CheckFailed as failure:
        result = {"status": "failed", "error": str(failure), "figures": failure.figures}
    except Exception as error:
        frames = [
            f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        message = redact(" ".join(f"{type(error).__name__}: {error}".split()))
        result = {"status": "failed", "error": message[:2000], "traceback": frames}
    gc.collect()  # Frees this check's device memory for the next.
    return result | {"seconds": time.perf_counter() - began}


def _line(name: str, result: Result) -> str:
    figures = ", ".join(
        f"{key}={value:{'.3g' if value < 100 else '.0f'}}"
        if isinstance(value, float)
        else f"{key}={value}"
        for key, value in result.get("figures", {}).items()
    )
    details = result.get("error") or result.get("reason") or figures
    return f"{result['status']:8}{name}: {details[:300]}"
