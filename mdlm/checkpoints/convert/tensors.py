"""Reads and writes safetensors files. Weights load slice by slice, directly onto their devices."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Shaped

from mdlm.checkpoints.convert.families import Family, Place
from mdlm.checkpoints.convert.stored import Files
from mdlm.checkpoints.hub import EXTRA, WHOLE
from mdlm.core.errors import InputError
from mdlm.model.config import ModelConfig
from mdlm.model.params import Params, abstract_params, stacked
from mdlm.model.storage import Storage

_VOCABULARY_AXIS = {"embedding": 0, "head": 1, "head_bias": 0}


def places(family: Family, name: str, shape: tuple[int, ...]) -> list[Place | None]:
    """Returns a weight's locations: one per layer if it is stacked, and otherwise just one."""
    layers = range(shape[0]) if stacked(name) else [None]
    return [family.place(name, layer) for layer in layers]


def read_params(
    files: Files, config: ModelConfig, dtype: str, rows: int, storage: Storage | None
) -> dict[str, Any]:
    """Loads the weights in `files` as our parameters.

    `rows` is the vocabulary size in the files. Any further token (the mask) is initialized to the
    mean of those rows. With a `storage`, each weight is converted as soon as it is read.
    """
    family, wanted = files.family, abstract_params(config)
    _check(files, family, wanted, rows)

    def layer(name: str, place: Place | None, shape: tuple[int, ...]) -> Shaped[np.ndarray, "..."]:
        if place is None:  # ModernBERT's first norm, or the logits of a first token.
            return np.ones(shape) if stacked(name) else np.zeros(shape)
        x, axis = files.read(place), _VOCABULARY_AXIS.get(name)
        if axis is None or x.shape == shape:
            return x
        mean = x.mean(axis, keepdims=True, dtype=np.float32).astype(x.dtype)
        return np.concatenate([x, mean.repeat(shape[axis] - rows, axis)], axis)

    def layers(name: str) -> Iterator[Shaped[np.ndarray, "..."]]:
        shape = wanted[name].shape
        if files.key(name) in files.tensors:
            return iter(files.read(Place(name)))
        return (layer(name, place, shape[1:]) for place in places(family, name, shape))

    def shard(name: str, index: Any) -> Shaped[np.ndarray, "..."]:
        if stacked(name):
            return np.stack([x[index[1:]].astype(dtype) for x in layers(name)])
        place = Place(name) if files.key(name) in files.tensors else family.place(name, None)
        return layer(name, place, wanted[name].shape)[index].astype(dtype, copy=False)

    def weight(name: str, like: jax.ShapeDtypeStruct) -> Any:
        if storage and storage.by_layer(name):
            return storage.of_layers(name, (x.astype(dtype, copy=False) for x in layers(name)))
        if storage and config.on_one_cpu and not stacked(name):  # A head is not transposed twice.
            return storage.of_array(name, shard(name, ...))
        read = functools.partial(shard, name)
        x = jax.make_array_from_callback(like.shape, like.sharding, read).block_until_ready()
        return storage.of_array(name, x) if storage else x

    return {name: weight(name, like) for name, like in wanted.items()}


def _expected(
    files: Files, family: Family, wanted: Mapping[str, jax.ShapeDtypeStruct], rows: int
) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, x in wanted.items():
        found = list(filter(None, places(family, name, x.shape)))
        if files.key(name) in files.tensors or not (found or name == "first"):
            yield name, x.shape
            continue
        for place in found:
            shape = list(x.shape[stacked(name) :])
            shape[-1] *= place.parts
            if name in _VOCABULARY_AXIS:
                shape[_VOCABULARY_AXIS[name]] = rows
            yield place.name, tuple(shape[::-1] if place.transposed else shape)


def _check(
    files: Files, family: Family, wanted: Mapping[str, jax.ShapeDtypeStruct], rows: int
) -> None:
    expected = {files.key(name): shape for name, shape in _expected(files, family, wanted, rows)}
    found = {name: x.shape for name, x in files.tensors.items()}
    copy = files.tables[1:] if "head" not in wanted else []  # A tied head is the embedding table.
    for name in sorted(expected.keys() | found.keys()):
        shapes = found.get(name), expected.get(name)
        if shapes[0] == shapes[1] or family.ignores(name) or name in copy:
            continue
        problem = f"has the shape {shapes[0]}, and config.json implies {shapes[1]}"
        if None in shapes:
            problem = "is missing" if shapes[0] is None else "has no place in the model"
        raise InputError(
            f"{files.folder}: the tensor {name} {problem}; use the model's own config and weights"
        )


def _written(
    family: Family, params: Params, dtype: str
) -> Iterator[tuple[bool, str, Shaped[np.ndarray, "..."]]]:
    """Yields (whether the family has this tensor, its name, its values) for each tensor."""
    parts: dict[Place, dict[int, tuple[str, int]]] = {}
    for name, x in params.items():
        found = places(family, name, x.shape)
        if not any(found):
            yield False, name, np.asarray(x, dtype)
        for layer, place in enumerate(found):
            if place:
                parts.setdefault(place._replace(part=0), {})[place.part] = name, layer
    for place, sources in parts.items():
        pieces = [
            params[n][i] if stacked(n) else params[n] for _, (n, i) in sorted(sources.items())
        ]
        tensor = np.concatenate([np.asarray(piece, dtype) for piece in pieces], axis=-1)
        yield True, place.name, np.ascontiguousarray(tensor.T if place.transposed else tensor)


def save_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # Its text holds the system's error number.
        if not (found := re.search(r"os error (\d+)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # By default, only its owner could read it.


def write_params(
    folder: Path, family: Family, params: Params, dtype: str, shard_bytes: int = 5 * 10**9
) -> dict[str, str]:
    """Writes the weights. Returns a map from tensor to shard file, empty if there is one file."""
    shard: dict[str, np.ndarray] = {}
    extra: dict[str, np.ndarray] = {}
    files: dict[str, str] = {}

    def close_shard() -> None:
        name = f"model-{len({*files.values()}) + 1:05}.safetensors"
        save_tensors(folder / name, shard)
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for theirs, name, tensor in _written(family, params, dtype):
        if shard and sum(x.nbytes for x in (*shard.values(), tensor)) > shard_bytes:
            close_shard()
        (shard if theirs or not family.modules else extra)[name] = tensor
    if extra:
        save_tensors(folder / EXTRA, extra)
    if not files:
        save_tensors(folder / WHOLE, shard)
    elif shard:
        close_shard()
    return files
