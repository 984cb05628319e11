"""Settings of the whole process, which the commands make and the library leaves to its user."""

import contextlib
import ctypes
import os
import platform
from importlib import util
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def _has_gpu() -> bool:
    """Whether a driver shows one: NVIDIA's, WSL's or AMD's."""
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg", "kfd"))


def skip_unused_cuda_checks() -> None:
    """The `chips` extra has JAX's CUDA plugin without the libraries, whose absence JAX logs."""
    if not _has_gpu():
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def keep_freed_memory() -> None:
    """On a CPU, XLA asks for its scratch memory on every call, and glibc maps it afresh."""
    accelerated = _has_gpu() or util.find_spec("libtpu")
    chosen = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not (accelerated or chosen):
        for option, value in [(_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)]:
            ctypes.CDLL(None).mallopt(option, value)


def keep_compiled_programs() -> None:
    """In JAX's persistent cache, unless the user has named one or ours cannot be written."""
    import jax

    from mdlm.folders import cache_folder

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # With a limit on its size, one killed write would break JAX's cache for good.
    folder = cache_folder() / "compiled"
    with contextlib.suppress(OSError):
        if jax.config.values["jax_compilation_cache_dir"] is None:
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
