"""Detects GPU drivers without importing any heavy library."""

import os
from pathlib import Path


def has_gpu_driver() -> bool:
    """Returns whether an NVIDIA, WSL or AMD GPU driver is present."""
    return any(Path("/dev", name).exists() for name in ("nvidia0", "nvidiactl", "dxg", "kfd"))


def skip_unused_cuda_checks() -> None:
    """Turns off JAX's check for CUDA libraries if there is no GPU driver.

    Without a driver, JAX never uses its CUDA plugin but still runs the check. The `chips` extra
    installs the plugin without those libraries, so every start would log a traceback.
    """
    if not has_gpu_driver():
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
