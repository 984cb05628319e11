"""Tiny settings for the real commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TEXT = "the quick brown fox jumps over the lazy dog.\n" * 60


def overrides(fields):
    return [f"--config.{name}={value}" for name, value in fields.items()]


_SMALL = {"model.width": 32, "model.layers": 2, "model.heads": 2, "model.mlp_width": 64}
_SHORT = {"train.accumulation": 1, "optimizer.warmup_steps": 5, "train.validation_rows": 8}
TINY_FIELDS = _SMALL | _SHORT | {"data.length": 48, "train.batch_size": 8, "train.steps": 6}
TINY_FIELDS |= {"train.validate_every": 0, "optimizer.learning_rate": 0.02}
TINY = overrides(TINY_FIELDS)
TINY_SUDOKU = overrides(_SMALL | _SHORT | {"train.steps": 300, "optimizer.learning_rate": 0.02})


def python(*arguments, devices=1, cwd=ROOT):
    """Runs Python in a new process, and returns its stdout."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}
