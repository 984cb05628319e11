"""Describes this machine's CPU, as Linux reports it."""

import functools
import os
import platform
from pathlib import Path


@functools.cache
def _fields() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    first = path.read_text().partition("\n\n")[0] if path.exists() else ""
    pairs = (line.partition(":") for line in first.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def cpu_flags() -> frozenset[str]:
    """Returns the names of an x86 CPU's instruction sets. Elsewhere there are none."""
    return frozenset(_fields().get("flags", "").split())


def cpu_name() -> str:
    return _fields().get("model name") or platform.machine()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def multiplies_bfloat16() -> bool:
    return bool(cpu_flags() & {"avx512_bf16", "amx_bf16"})
