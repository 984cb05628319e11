"""Train, distil, sample and evaluate diffusion language models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from mdlm.core.drivers import skip_unused_cuda_checks
from mdlm.core.errors import InputError

if TYPE_CHECKING:
    from mdlm.inference.language_model import LanguageModel
    from mdlm.inference.loading import load
    from mdlm.inference.results import Generation, Likelihood, Outputs
    from mdlm.training.api import train
    from mdlm.training.callbacks import Callback
    from mdlm.training.losses import make_loss

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "Generation",
    "InputError",
    "LanguageModel",
    "Likelihood",
    "Outputs",
    "load",
    "make_loss",
    "train",
]

_HOMES = {
    **dict.fromkeys(["Generation", "Likelihood", "Outputs"], "inference.results"),
    "Callback": "training.callbacks",
    "LanguageModel": "inference.language_model",
    "load": "inference.loading",
    "make_loss": "training.losses",
    "train": "training.api",
}

skip_unused_cuda_checks()


def __getattr__(name: str) -> Any:
    """Imports the public names, and so JAX, on first use. This keeps `--help` quick."""
    if name not in _HOMES:
        raise AttributeError(f"module 'mdlm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mdlm.{_HOMES[name]}"), name)
