"""Keeps a command's compiled programs on disk, so that its next start does not trace them.

JAX's own cache is keyed by the traced program, and on a CPU tracing takes longer than a short
generation. The key here is all that the trace depends on, so only mdlm's own models and rules,
whose source is known, can use it.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import pickle
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from mdlm.core.cpu import cpu_flags, usable_cores
from mdlm.core.errors import InputError
from mdlm.core.writing import write_file
from mdlm.model import native
from mdlm.model.transformer import Transformer
from mdlm.parallel.memory import planned_bytes
from mdlm.sampling.loop import complete
from mdlm.sampling.program import Program

_LIBRARIES = "mdlm", "jax", "jaxlib", "flax", "numpy"


@dataclasses.dataclass(frozen=True)
class Executables:
    """Compiles the jitted functions of a `Program`. Without a `folder`, it keeps nothing."""

    folder: Path | None = None

    def prepared(self, function: Any, program: Program, *inputs: Any) -> tuple[Any, int]:
        """Returns the compiled `function`, and the bytes that it needs on a device."""
        if self.folder and _is_ours(program):
            return _stored(
                self.folder / _key(function, program, inputs), function, program, *inputs
            )
        if function is not complete:
            compiled = function.lower(program, *inputs).compile()
            return compiled, planned_bytes(compiled)
        # One batch may be quick, and looking up its program and plan takes a tenth of a second.
        leaves, structure = jax.tree.flatten((program, inputs))
        plan = _plan(structure, *((jax.typeof(x), getattr(x, "sharding", None)) for x in leaves))
        if not plan:
            plan.append(planned_bytes(complete.lower(program, *inputs).compile()))
        return complete, plan[0]


@functools.lru_cache(256)
def _plan(*signature: Any) -> list[int]:
    """Returns the list that holds the bytes of `complete` for these inputs, once they are known."""
    return []


def _stored(path: Path, function: Any, *arguments: Any) -> tuple[jax.stages.Compiled, int]:
    with contextlib.suppress(Exception):  # A missing or damaged file is written again.
        code, outputs, needed = pickle.loads(path.read_bytes())
        inputs, devices = jax.tree.structure((arguments, {})), jax.local_devices()[:1]
        return deserialize_and_load(code, inputs, outputs, execution_devices=devices), needed
    compiled = _compiled_anew(function.lower(*arguments))
    (code, _, outputs), needed = serialize(compiled), planned_bytes(compiled)
    with contextlib.suppress(InputError):  # The folder may be read-only or full.
        write_file(path, pickle.dumps((code, outputs, needed)))
    return compiled, needed


def _compiled_anew(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Avoids JAX's caches, since a program from its folder is serialised without its code."""
    enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX decides once whether it uses the cache.
    try:
        return lowered.compile({"xla_embed_ir_in_executable": False})  # Any option skips memory.
    finally:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()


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
        [usable_cores(), os.environ.get("XLA_FLAGS"), os.environ.get("MDLM_ATTENTION")],
        sorted(jax.config.values.items()),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
