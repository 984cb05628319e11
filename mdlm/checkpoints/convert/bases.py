"""Recognises the base model that a drafter or an exported adapter was trained on."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mdlm.checkpoints.convert.families import Place
from mdlm.checkpoints.convert.stored import Files

# Two matrices of the last layer, which nearly any fine-tuning changes.
_SAMPLED = "layers.value.kernel", "layers.down.kernel"


def _digest(read: Callable[[str], Any]) -> str:
    rounded = (np.asarray(read(name)).astype("bfloat16").tobytes() for name in _SAMPLED)
    return hashlib.sha256(b"".join(rounded)).hexdigest()


def fingerprint_of_params(params: Mapping[str, Any]) -> str:
    return _digest(lambda name: params[name][-1])


def fingerprint_of_files(files: Files, layers: int) -> str:
    def read(name: str) -> Any:
        place = files.family.place(name, layers - 1)
        return files.read(place) if place else files.read(Place(name))[-1]

    return _digest(read)
