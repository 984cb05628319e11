"""Opens a trained model: a run folder, or a pretrained one."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm import hub
from mdlm.convert.importing import Pretrained
from mdlm.errors import InputError, located, out_of_memory
from mdlm.folders import Location, in_bucket, location
from mdlm.generation import LanguageModel
from mdlm.model.config import ModelConfig, compute_dtype
from mdlm.model.params import abstract_params, for_sampling, with_params
from mdlm.parallel.memory import capacity, gigabytes, held_bytes
from mdlm.parallel.mesh import make_mesh, mesh_shape
from mdlm.rounds import config_at
from mdlm.run_folder import Run, model_config, read_auto
from mdlm.weights import chosen_step, read_weights, saved_steps, stored_shapes

Devices = Mapping[str, int] | Mesh | None
_SPLIT = "split them over more devices with --config.mesh.tensor or .fsdp, or use a smaller model"


def load(
    path: str | Path, *, step: int | None = None, weights: str | None = None, mesh: Devices = None
) -> LanguageModel:
    """The model in a run or Hugging Face folder, at `hf:NAME[@revision]`, or `tiny-sudoku`.

    A run's is that of `step`, or of its newest checkpoint. `weights` is "ema" or "raw". By default
    it is the moving average, if the run kept one. A `mesh` such as `{"fsdp": 4, "tensor": 2}`
    spreads the model and its batches over all devices, and `{}` is the run's own if that fits.
    Without one, it is on the first device.
    """
    with out_of_memory(f"the weights of {path} do not fit, so {_SPLIT}"):
        return _Checkpoint.open(path, step, weights, mesh).fitted().read(unstack=True)


def load_stacked(
    path: str | Path, step: int | None, weights: str | None, mesh: Devices = None
) -> LanguageModel:
    """With the layers' weights stacked, as training and exporting take them."""
    return _Checkpoint.open(path, step, weights, mesh).fitted().read()


def load_onto(path: str, mesh: Mesh | None, dtype: str) -> LanguageModel:
    """Sharded as training will have it. Pretrained weights are read as `dtype`."""
    return _Checkpoint.open(path, None, None, mesh).read(dtype)


def load_shapes(
    path: str, step: int | None, weights: str | None, mesh: Devices, devices: Sequence[Any]
) -> LanguageModel:
    """What `load` would give on `devices`, with shapes in place of weights, which are not read."""
    checkpoint = _Checkpoint.open(path, step, weights, mesh, devices).narrowed()
    if isinstance(run := checkpoint.description, Run):
        # A run that has no checkpoint yet can be planned all the same.
        step = chosen_step(run, saved_steps(run) or [run.config.train.steps], step)
    return checkpoint.model(for_sampling(checkpoint.shape, checkpoint.shapes()), step)


def read_description(path: str | Path) -> Run | Pretrained:
    """The config and the tokenizer, without the weights."""
    is_run = in_bucket(path) or Run.exists(Path(path)) or not hub.is_pretrained(path)
    return Run.read(location(path)) if is_run else Pretrained.read(path)


@dataclasses.dataclass(frozen=True)
class _Checkpoint:
    """A model whose weights have been chosen and placed, and not yet read."""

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
        """Of the weights, in the types in which they are read."""
        dtype = compute_dtype(self.config.model.dtype)
        if isinstance(self.description, Run):
            trained, base = stored_shapes(self.shape, dtype)
            return trained | base
        return {name: x.update(dtype=dtype) for name, x in abstract_params(self.shape).items()}

    def narrowed(self) -> "_Checkpoint":
        """In bfloat16 where `auto` means that: on a chip, and on a CPU that float32 would fill."""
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
        """Refuses weights that cannot fit, before any are downloaded."""
        narrowed = self.narrowed()
        size, room = held_bytes(narrowed.shapes()), capacity(self.shape.device)
        if size > room:
            raise InputError(
                f"out of memory: the weights of {self.name} take {gigabytes(size)} on a device "
                f"that has room for {gigabytes(room)}; {_SPLIT}"
            )
        return narrowed

    def read(self, dtype: str = "", unstack: bool = False) -> LanguageModel:
        found, own_dtype = self.description, compute_dtype(self.config.model.dtype)
        if isinstance(found, Pretrained):
            return self.model(found.params(dtype or own_dtype, self.mesh, unstack), None)
        assert self.weights is not None
        step, params = read_weights(found, self.step, self.weights, self.mesh, own_dtype)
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
