"""Process-wide settings. The commands apply them, and the library leaves them to its user."""

import atexit
import contextlib
import ctypes
import gc
import os
import platform
from importlib import util
from pathlib import Path

from mdlm.core.cpu import usable_cores
from mdlm.core.drivers import has_gpu_driver
from mdlm.core.progress import say

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def _accelerated() -> bool:
    return bool(has_gpu_driver() or util.find_spec("libtpu"))


def split_cpu_in_two() -> None:
    """Gives JAX two CPU devices, unless it has started or the user chose their number.

    A small model's operations are too short to share between cores, but half a batch is not.
    """
    import jax

    chosen = jax.config.values["jax_num_cpu_devices"] > 0
    chosen |= "device_count" in os.environ.get("XLA_FLAGS", "")
    if usable_cores() > 1 and not (chosen or _accelerated()):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", 2)


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory. It would otherwise remap XLA's CPU scratch on every call."""
    chosen = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not (_accelerated() or chosen):
        for option, value in [(_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)]:
            ctypes.CDLL(None).mallopt(option, value)


def keep_compiled_programs() -> None:
    """Points JAX's compile cache at our folder, unless the user set one or ours is read-only."""
    import jax

    from mdlm.core.paths import cache_folder

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # The cache has no size limit, since with one an interrupted write would break it permanently.
    folder = cache_folder() / "compiled"
    with contextlib.suppress(OSError):
        if jax.config.values["jax_compilation_cache_dir"] is None:
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))


def executables_folder() -> Path | None:
    """Returns where to keep whole programs, or None if the user has moved or disabled the cache."""
    import jax

    from mdlm.core.paths import cache_folder

    settings, folder = jax.config.values, cache_folder() / "compiled"
    ours = settings["jax_compilation_cache_dir"] == str(folder)
    return folder / "sampling" if ours and settings["jax_enable_compilation_cache"] else None


def collect_garbage_rarely() -> None:
    """Importing and tracing make many lasting objects, which each full collection would visit."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # Python also collects when it exits.


def require_shared_compile_cache() -> None:
    """Turns the compile cache off in a job of several processes, unless they all share it.

    JAX writes the cache from process 0 alone. With a cache on each host, that process would skip a
    compilation in which the others wait for its share of the GPU autotuning.
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    from mdlm.core.paths import in_bucket
    from mdlm.parallel import hosts

    settings = jax.config.values
    enabled = settings["jax_enable_compilation_cache"]
    folder = settings["jax_compilation_cache_dir"] if enabled else None
    jax.config.update("jax_enable_compilation_cache", False)  # Comparing the hosts compiles too.
    bucket = folder if folder and in_bucket(folder) else None
    shared = hosts.agree(bucket) and (bool(bucket) or hosts.share(folder))
    jax.config.update("jax_enable_compilation_cache", shared)
    compilation_cache.reset_cache()  # JAX decides once whether it uses the cache.
    if folder and not shared:
        say(
            f"The compile cache is off, because the hosts do not share {folder}. To use one, set "
            "JAX_COMPILATION_CACHE_DIR to a shared folder."
        )
