"""Keeps a command's compiled programs on disk, so that its next start does not trace them.

JAX's own cache is keyed by the traced program, and on a CPU tracing takes longer than a short
generation. The key here is all that the trace depends on, so only mdlm's own models and rules,
whose source is known, can use it.
"""

import contextlib
import dataclasses
import hashlib
import os
import pickle
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from mdlm.core.cpu import cpu_flags
from mdlm.core.errors import InputError
from mdlm.core.writing import write_file
from mdlm.model import native
from mdlm.model.transformer import Transformer
from mdlm.sampling.program import Program

_LIBRARIES = "mdlm", "jax", "jaxlib", "flax", "numpy"


@dataclasses.dataclass(frozen=True)
class Executables:
    """Compiles the jitted functions of a `Program`. Without a `folder`, it keeps nothing."""

    folder: Path | None = None

    def compiled(self, function: Any, program: Program, *inputs: Any) -> jax.stages.Compiled:
        if self.folder is None or not _is_ours(program):
            return function.lower(program, *inputs).compile()
        path = self.folder / _key(function, program, inputs)
        with contextlib.suppress(Exception):  # A missing or damaged file is written again.
            code, outputs = pickle.loads(path.read_bytes())
            structure = jax.tree.structure(((program, *inputs), {}))
            return serialize_executable.deserialize_and_load(
                code, structure, outputs, execution_devices=jax.local_devices()[:1]
            )
        compiled = function.lower(program, *inputs).compile()
        code, _, outputs = serialize_executable.serialize(compiled)
        with contextlib.suppress(InputError):  # The folder may be read-only or full.
            write_file(path, pickle.dumps((code, outputs)))
        return compiled


def _is_ours(program: Program) -> bool:
    model, rules = program.denoiser, program.sampler.rules
    # A rule that steers holds a user's function.
    built_in = all(type(x).__module__.startswith("mdlm.") and not x.has("steer") for x in rules)
    alone = jax.process_count() == 1
    return built_in and alone and type(model) is Transformer and model.config.on_one_cpu


def _key(function: Any, program: Program, inputs: tuple[Any, ...]) -> str:
    assert isinstance(program.denoiser, Transformer)
    config, root = program.denoiser.config, Path(__file__).parents[1]
    leaves = jax.tree.leaves_with_path((program, inputs))
    sources = [path for name in ("model", "sampling") for path in (root / name).rglob("*.py")]
    parts = [
        function.__qualname__,
        vars(config) | {"trained": sorted(config.trained), "dtype": config.precision},
        config.native_kernels and native.available(),
        jax.tree.structure((program._replace(denoiser=None), inputs)),  # type: ignore[arg-type]
        [(jax.tree_util.keystr(path), jax.typeof(x)) for path, x in leaves],
        [path.read_bytes() for path in sorted(sources)],
        [import_module(name).__version__ for name in _LIBRARIES],
        sorted(cpu_flags()),
        [os.cpu_count(), os.environ.get("XLA_FLAGS"), os.environ.get("MDLM_ATTENTION")],
        sorted(jax.config.values.items()),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
