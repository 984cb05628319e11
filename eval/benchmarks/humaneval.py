"""HumanEval (Chen et al., arXiv 2107.03374): Python functions to complete."""

import contextlib
import functools
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from mdlm.core.errors import InputError
from mdlm.eval.benchmarks import Benchmark, Protocol
from mdlm.eval.benchmarks.cleanup import cleaned_program
from mdlm.eval.benchmarks.programs import assembled_program

SECONDS, BYTES = 10, 2**31
# A program passes only if the runner then writes a random token, so an early `exit(0)` fails.
_RUNNER = """
import pathlib, resource, sys
seconds, size = map(int, sys.argv[1:3])
for limit, most in [("CPU", seconds + 1), ("AS", size), ("FSIZE", 2**24), ("CORE", 0)]:
    kind = getattr(resource, "RLIMIT_" + limit)
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
result, write = pathlib.Path("result").resolve(), pathlib.Path.write_text
token, program = sys.stdin.buffer.read().decode().split("\\n", 1)
exec(program, {"__name__": "solution"})
write(result, token)
"""


def runs_cleanly(program: str) -> bool:
    """Returns whether `program` runs to its end in a subprocess.

    The subprocess has resource limits, which guard against accidents and not against attacks.
    """
    token, command = (
        secrets.token_hex(),
        [sys.executable, "-I", "-c", _RUNNER, str(SECONDS), str(BYTES)],
    )
    silent: dict[str, Any] = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options: Any = {
            "cwd": folder,
            "env": {
                "OPENBLAS_NUM_THREADS": "1",
                "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            },
            "start_new_session": True,
        }
        with subprocess.Popen(command, stdin=subprocess.PIPE, **options, **silent) as child:
            try:
                child.communicate(f"{token}\n{program}".encode(), timeout=SECONDS)
            except subprocess.TimeoutExpired:
                return False
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # Also kills any processes it started.
        result = Path(folder, "result")
        return result.is_file() and result.read_bytes() == token.encode()


@functools.cache
def _check_runner() -> None:
    if not runs_cleanly("pass"):
        raise InputError(
            f"a child Python with {BYTES >> 30} GB cannot run here, so every answer would fail; "
            "raise this shell's ulimit, or score on Linux"
        )


def passes(text: str, example: dict[str, Any]) -> bool | None:
    """Returns whether the answer's code passes its tests, or None if it does not parse."""
    code = assembled_program(example["code"], text, example["entry_point"], example["test"])
    return _passes_tests(code, example) if code else None


def passes_after_cleanup(text: str, example: dict[str, Any]) -> bool | None:
    """Scores as Dream does. Returns None if no valid definition of the function is left."""
    code = cleaned_program(example["code"], text, example["entry_point"])
    return _passes_tests(code, example) if code else None


def _passes_tests(code: str, example: dict[str, Any]) -> bool:
    _check_runner()
    return runs_cleanly(f"{code}\n\n{example['test']}\n\ncheck({example['entry_point']})")


def _read(fields: dict[str, Any], file: str) -> dict[str, Any]:
    return {"code": fields["prompt"], "test": fields["test"], "entry_point": fields["entry_point"]}


BENCHMARK = Benchmark(
    source="hf:openai/openai_humaneval,split=test",
    shot_source="",
    read=_read,
    template="{code}",
    stop=("\nclass", "\ndef", "\n#", "\nif", "\nprint"),
    scorer=passes,
    runs_code=True,
    protocols={
        "": Protocol(shots=0, max_tokens=512),
        "llada": Protocol(shots=0, max_tokens=1024),
        "dream": Protocol(
            shots=0,
            max_tokens=512,
            settings={"temperature": 0.2, "top_p": 0.95},
            overrides={"stop": (), "scorer": passes_after_cleanup},
        ),
    },
)
