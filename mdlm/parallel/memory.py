"""Measures device memory, and how much of it arrays and compiled programs need."""

import math
import os
from pathlib import Path
from typing import Any

import jax

from mdlm.parallel.chips import chip_memory

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_HOST_SHARE = 0.85  # The rest is for Python, the compiler and the system.


def capacity(device: Any) -> int:
    """Returns the bytes that JAX may use on `device`. For a CPU, that is most of the RAM."""
    if size := chip_memory(device):
        return int(size * float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75)))
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return int(_HOST_SHARE * (size if limit == "max" else min(size, int(limit))))


def held_bytes(arrays: Any) -> int:
    """Returns the bytes per device of a pytree of arrays or `ShapeDtypeStruct`s."""
    leaves = (x for x in jax.tree.leaves(arrays) if hasattr(x, "sharding"))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def working_bytes(compiled: Any) -> int:
    """Returns the bytes of a program's temporaries, and of outputs that reuse no input buffer."""
    return _working(compiled.memory_analysis())


def planned_bytes(compiled: Any) -> int:
    """Returns the total bytes per device that a compiled program needs."""
    plan = compiled.memory_analysis()
    return plan.argument_size_in_bytes + _working(plan)


def _working(plan: Any) -> int:
    return plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
