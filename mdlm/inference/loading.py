"""Loads a model from a training run's folder or from a pretrained checkpoint."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm.checkpoints import hub
from mdlm.checkpoints.convert.importing import Pretrained
from mdlm.checkpoints.run_folder import Run, model_config, read_auto
from mdlm.checkpoints.weights import chosen_step, read_weights, saved_steps, stored_shapes
from mdlm.core.errors import InputError, located, out_of_memory
from mdlm.core.paths import Location, in_bucket, location
from mdlm.inference.generation import LanguageModel
from mdlm.model.config import ModelConfig, compute_dtype
from mdlm.model.params import abstract_params, for_sampling, with_params
from mdlm.objectives.choose import config_at
from mdlm.parallel.memory import capacity, gigabytes, held_bytes
from mdlm.parallel.mesh import make_mesh, mesh_shape

Devices = Mapping[str, int] | Mesh | None
_SPLIT = "split them over more devices with --config.mesh.tensor or .fsdp, or use a smaller model"


def load(
    path: str | Path, *, step: int | None = None, weights: str | None = None, mesh: Devices = None
) -> LanguageModel:
    """Loads a trained model for generation.

    Args:
        path: A run folder, a Hugging Face folder, `hf:NAME[@revision]`, or "tiny-sudoku".
        step: The step of a run's checkpoint. The default is the newest.
        weights: "ema" or "raw", for a run. The default is the moving average, if the run kept one.
        mesh: Axis sizes such as `{"fsdp": 4, "tensor": 2}`, which shard the model and its batches
            over all devices. `{}` selects the run's own mesh if that fits. Without a mesh, the
            model is placed on the first device.

    Example:
        >>> import mdlm
        >>> model = mdlm.load("tiny-sudoku")
        >>> model.config.data.length
        81
    """
    with out_of_memory(f"the weights of {path} do not fit, so {_SPLIT}"):
        return _Checkpoint.open(path, step, weights, mesh).fitted().read(unstack=True)


def load_stacked(
    path: str | Path, step: int | None, weights: str | None, mesh: Devices = None
) -> LanguageModel:
    """Loads a model with its layers' weights stacked, as training and exporting need them."""
    return _Checkpoint.open(path, step, weights, mesh).fitted().read()


def load_onto(path: str, mesh: Mesh | None, dtype: str) -> LanguageModel:
    """Loads a model sharded for training on `mesh`. Pretrained weights are read as `dtype`."""
    return _Checkpoint.open(path, None, None, mesh).read(dtype)


def load_shapes(
    path: str, step: int | None, weights: str | None, mesh: Devices, devices: Sequence[Any]
) -> LanguageModel:
    """Returns what `load` would on `devices`, with abstract shapes in place of the weights."""
    checkpoint = _Checkpoint.open(path, step, weights, mesh, devices).narrowed()
    if isinstance(run := checkpoint.description, Run):
        # A run that has no checkpoint yet can be planned all the same.
        step = chosen_step(run, saved_steps(run) or [run.config.train.steps], step)
    return checkpoint.model(for_sampling(checkpoint.shape, checkpoint.shapes()), step)


def read_description(path: str | Path) -> Run | Pretrained:
    """Reads a model's config and tokenizer, without its weights."""
    is_run = in_bucket(path) or Run.exists(Path(path)) or not hub.is_pretrained(path)
    return Run.read(location(path)) if is_run else Pretrained.read(path)


@dataclasses.dataclass(frozen=True)
class _Checkpoint:
    """A checkpoint whose step, weights and mesh are chosen, but whose arrays are not yet read."""

    name: str
    description: Run | Pretrained
    config: ConfigDict
    step: int | None
    weights: str | None
    mesh: Mesh | None

    @classmethod
    def open(
        cls,
        path: str | Path,
        step: int | None,
        weights: str | None,
        mesh: Devices,
        devices: Sequence[Any] = (),
    ) -> "_Checkpoint":
        found = read_description(path)
        if isinstance(found, Run):
            path, kept = str(found.path), ["ema", "raw"] if found.config.optimizer.ema else ["raw"]
            if (weights := weights or kept[0]) not in kept:
                raise InputError(f"{path} has no {weights!r} weights; use {' or '.join(kept)}")
        elif step or weights:
            raise InputError(f"{path} has just one set of weights; leave out --step and --weights")
        mesh = _resolved(mesh, found.config, path, devices)
        return cls(str(path), found, found.config, step, weights, mesh)

    @property
    def shape(self) -> ModelConfig:
        return model_config(self.config, self.description.tokenizer).on(self.mesh)

    def shapes(self) -> dict[str, Any]:
        """Returns the weights' shapes, with the dtypes in which they are read."""
        dtype = compute_dtype(self.config.model.dtype)
        if isinstance(self.description, Run):
            trained, base = stored_shapes(self.shape, dtype)
            return trained | base
        return {name: x.update(dtype=dtype) for name, x in abstract_params(self.shape).items()}

    def narrowed(self) -> "_Checkpoint":
        """Resolves `auto` to bfloat16 on an accelerator, or on a CPU too small for float32."""
        device, narrow = self.shape.device, copy.deepcopy(self.config)
        narrow.model.dtype = narrow.model.dtype.replace("auto", "bfloat16")
        changed = dataclasses.replace(self, config=narrow)
        if self.shape.chip:
            return changed
        size = held_bytes(self.shapes())
        # A tenth of the memory is left for sampling.
        if size <= 0.9 * capacity(device) or held_bytes(changed.shapes()) == size:
            return self
        print(f"Using bfloat16, since float32 would take {gigabytes(size)}.", file=sys.stderr)
        return changed

    def fitted(self) -> "_Checkpoint":
        """Resolves the dtype, and raises before any download if the weights cannot fit."""
        narrowed = self.narrowed()
        size, room = held_bytes(narrowed.shapes()), capacity(self.shape.device)
        if size > room:
            raise InputError(
                f"out of memory: the weights of {self.name} take {gigabytes(size)} on a device "
                f"that has room for {gigabytes(room)}; {_SPLIT}"
            )
        return narrowed

    def read(self, dtype: str = "", unstack: bool = False) -> LanguageModel:
        """Reads the weights. `unstack` is for sampling, and casts a run to its compute dtype."""
        found, own_dtype = self.description, compute_dtype(self.config.model.dtype)
        if isinstance(found, Pretrained):
            return self.model(found.params(dtype or own_dtype, self.mesh, unstack), None)
        assert self.weights is not None
        run_dtype = own_dtype if unstack else ""
        step, params = read_weights(found, self.step, self.weights, self.mesh, run_dtype)
        return self.model(for_sampling(self.shape, params) if unstack else params, step)

    def model(self, params: dict[str, Any], step: int | None) -> LanguageModel:
        found, config = self.description, self.config
        origin = {"path": self.name, "step": step, "weights": self.weights}
        origin["data_sha256"] = found.data_fingerprint
        if isinstance(found, Run):
            assert step is not None and self.weights is not None
            config, auto = config_at(config, step), read_auto(found.path, step, self.weights)
        else:
            folder = found.repository.folder
            auto = hub.read_json(folder / hub.OWN).get("auto")
            origin |= {"revision": folder.name} if folder.parent.name == "snapshots" else {}
        return LanguageModel(with_params(self.shape, params), found.tokenizer, config, origin, auto)


def _resolved(
    mesh: Devices, config: ConfigDict, name: str | Location, devices: Sequence[Any]
) -> Mesh | None:
    model = config.model.to_dict()
    if mesh == {}:
        with contextlib.suppress(InputError):
            return make_mesh(config.mesh.to_dict(), model, devices=devices)
    if not isinstance(mesh, Mesh):
        return None if mesh is None else make_mesh(mesh, model, devices=devices)
    with located(str(name)):
        mesh_shape({k: mesh.shape[k] for k in ("fsdp", "tensor")}, mesh.size, model)
    return mesh
