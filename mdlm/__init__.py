"""Train, distil, sample and evaluate diffusion language models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from mdlm.core.drivers import skip_unused_cuda_checks
from mdlm.core.errors import InputError

if TYPE_CHECKING:
    from mdlm.inference.generation import LanguageModel
    from mdlm.inference.loading import load
    from mdlm.inference.results import Generation

__version__ = "0.1.0"
__all__ = ["Generation", "InputError", "LanguageModel", "load"]

_HOMES = {"Generation": "results", "LanguageModel": "generation", "load": "loading"}

skip_unused_cuda_checks()


def __getattr__(name: str) -> Any:
    """Imports the public names, and so JAX, on first use. This keeps `--help` quick."""
    if name not in _HOMES:
        raise AttributeError(f"module 'mdlm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mdlm.inference.{_HOMES[name]}"), name)
