"""The checkpoint, hardware and versions that every report records for reproducibility."""

import os
import platform
from importlib import metadata
from typing import Any

import jax

from mdlm import __version__
from mdlm.inference.language_model import LanguageModel, precision_of
from mdlm.parallel.placement import mesh_of

FORMAT = 1


def provenance(model: LanguageModel) -> dict[str, Any]:
    packages = {name: metadata.version(name) for name in ("jax", "jaxlib", "flax")}
    return {
        "format": FORMAT,
        "checkpoint": model.origin,
        "device": jax.local_devices()[0].device_kind,
        "mesh": dict(mesh.shape) if (mesh := mesh_of(model.denoiser)) else None,
        "cpus": os.cpu_count(),
        **precision_of(model),
        "versions": {"python": platform.python_version(), "mdlm": __version__, **packages},
    }
