"""Opens a trained model: a run folder, or a pretrained one."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path

from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm import hub
from mdlm.convert.importing import Pretrained
from mdlm.errors import InputError, located
from mdlm.folders import Location, in_bucket, location
from mdlm.generation import LanguageModel
from mdlm.model.config import compute_dtype
from mdlm.model.params import for_sampling, with_params
from mdlm.model.transformer import Transformer
from mdlm.parallel.mesh import make_mesh, mesh_shape
from mdlm.rounds import config_at
from mdlm.run_folder import Run, model_config, read_auto
from mdlm.weights import read_weights

Devices = Mapping[str, int] | Mesh | None


def load(
    path: str | Path, *, step: int | None = None, weights: str | None = None, mesh: Devices = None
) -> LanguageModel:
    """The model in a run or Hugging Face folder, at `hf:NAME[@revision]`, or `tiny-sudoku`.

    A run's is that of `step`, or of its newest checkpoint. `weights` is "ema" or "raw". By default
    it is the moving average, if the run kept one. A `mesh` such as `{"fsdp": 4, "tensor": 2}`
    spreads the model and its batches over all devices, and `{}` is the run's own if that fits.
    Without one, it is on the first device.
    """
    model = load_stacked(path, step, weights, mesh)
    assert isinstance(model.denoiser, Transformer)
    return dataclasses.replace(model, denoiser=for_sampling(model.denoiser))


def load_stacked(
    path: str | Path, step: int | None, weights: str | None, mesh: Devices = None
) -> LanguageModel:
    """With its weights as they are stored."""
    if _is_run(path):
        return _load_run(location(path), mesh, step, weights)
    if step or weights:
        raise InputError(f"{path} has just one set of weights; leave out --step and --weights")
    return _load_pretrained(path, mesh)


def load_onto(path: str, mesh: Mesh | None, dtype: str) -> LanguageModel:
    """Sharded as training will have it. Pretrained weights are read as `dtype`."""
    return _load_run(location(path), mesh) if _is_run(path) else _load_pretrained(path, mesh, dtype)


def read_description(path: str) -> Run | Pretrained:
    """The config and the tokenizer, without the weights."""
    return Run.read(location(path)) if _is_run(path) else Pretrained.read(path)


def _is_run(path: str | Path) -> bool:
    return in_bucket(path) or Run.exists(Path(path)) or not hub.is_pretrained(path)


def _fitted(mesh: Devices, config: ConfigDict, name: str | Location) -> Mesh | None:
    if mesh == {}:
        with contextlib.suppress(InputError):
            return make_mesh(config.mesh.to_dict(), config.model.to_dict())
    if not isinstance(mesh, Mesh):
        return None if mesh is None else make_mesh(mesh, config.model.to_dict())
    with located(str(name)):
        mesh_shape(
            {k: mesh.shape[k] for k in ("fsdp", "tensor")}, mesh.size, config.model.to_dict()
        )
    return mesh


def _load_run(
    path: Location, mesh: Devices, step: int | None = None, weights: str | None = None
) -> LanguageModel:
    run = Run.read(path)
    kept = ["ema", "raw"] if run.config.optimizer.ema else ["raw"]
    weights, mesh = weights or kept[0], _fitted(mesh, run.config, path)
    if weights not in kept:
        raise InputError(f"{path} has no {weights!r} weights; use {' or '.join(kept)}")
    step, params = read_weights(run, step, weights, mesh)
    denoiser = with_params(run.model_config.on(mesh), params)
    origin = {"path": str(path), "step": step, "weights": weights}
    origin["data_sha256"] = run.data_fingerprint
    config, auto = config_at(run.config, step), read_auto(run.path, step, weights)
    return LanguageModel(denoiser, run.tokenizer, config, origin, auto)


def _load_pretrained(name: str | Path, mesh: Devices, dtype: str = "") -> LanguageModel:
    found = Pretrained.read(name)
    config, tokenizer, mesh = found.config, found.tokenizer, _fitted(mesh, found.config, name)
    params = found.params(dtype or compute_dtype(config.model.dtype), mesh)
    origin = {"path": str(name), "step": None, "weights": None}
    origin["data_sha256"] = found.data_fingerprint
    if (folder := found.repository.folder).parent.name == "snapshots":
        origin["revision"] = folder.name
    denoiser = with_params(model_config(config, tokenizer).on(mesh), params)
    auto = hub.read_json(folder / hub.OWN).get("auto")
    return LanguageModel(denoiser, tokenizer, config, origin, auto)
