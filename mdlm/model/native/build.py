"""Compiles the kernels for this CPU on first use, and registers them with XLA."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib

from mdlm.core.cpu import cpu_flags
from mdlm.core.paths import cache_folder
from mdlm.core.progress import say_once

SOURCES = Path(__file__).parent
_FLAGS = "-O3", "-march=native", "-std=c++17", "-shared", "-fPIC", "-fno-math-errno", "-w"
_TARGETS = "mdlm_products", "mdlm_attention", "mdlm_lookup", "mdlm_means"


def available() -> bool:
    """Returns whether the kernels can be used. `MDLM_KERNELS=0` turns them off."""
    wanted = os.environ.get("MDLM_KERNELS") != "0" and {"avx2", "fma"} <= cpu_flags()
    return wanted and _registered()


@functools.cache
def _registered() -> bool:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]*"))]
    recipe = repr([command, sources, sorted(cpu_flags()), jaxlib.__version__])
    path = cache_folder() / "kernels" / f"{hashlib.sha256(recipe.encode()).hexdigest()[:24]}.so"
    try:
        if not path.exists():
            _compile(command, path)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        say_once(f"The faster CPU kernels are off: {error}. MDLM_KERNELS=0 hides this note.")
        return False
    for name in _TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return True


def _compile(command: list[str], path: Path) -> None:
    if not shutil.which(command[0]):
        raise FileNotFoundError("they need a C++ compiler, so install g++ or set CXX")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (log := path.with_suffix(".log")).exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            files = [f"-I{jax.ffi.include_dir()}", str(SOURCES / "kernels.cc"), "-o", str(draft)]
            done = subprocess.run([*command, *files], capture_output=True)
            if done.returncode == 0:
                draft.replace(path)
                return
        log.write_bytes(done.stderr)
    raise OSError(f"{command[0]} failed; read {log}, and delete it to try again")
