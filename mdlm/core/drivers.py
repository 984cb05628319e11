"""Whether this machine has a GPU driver. This imports nothing heavy."""

import os
from pathlib import Path


def has_gpu_driver() -> bool:
    """NVIDIA's, WSL's or AMD's."""
    return any(Path("/dev", name).exists() for name in ("nvidia0", "nvidiactl", "dxg", "kfd"))


def skip_unused_cuda_checks() -> None:
    """Without a driver, JAX never uses its CUDA plugin, but still checks for CUDA's libraries.

    The `chips` extra installs the plugin without them, so every start would log a traceback.
    """
    if not has_gpu_driver():
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
