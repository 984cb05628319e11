"""Opens a run folder or a pretrained checkpoint, checks that it fits, and reads its weights."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm.checkpoints import hub
from mdlm.checkpoints.convert.importing import Pretrained
from mdlm.checkpoints.run_folder import Run, model_config, read_auto
from mdlm.checkpoints.weights import Step, chosen_step, read_weights, saved_steps
from mdlm.core.errors import InputError, located
from mdlm.core.paths import Location, in_bucket, location
from mdlm.core.progress import say
from mdlm.data.tokenizers import Tokenizer
from mdlm.model.config import ModelConfig
from mdlm.model.params import abstract_params, with_params
from mdlm.model.storage import for_sampling
from mdlm.model.transformer import Transformer
from mdlm.objectives.choose import config_at
from mdlm.parallel.memory import capacity, gigabytes, held_bytes
from mdlm.parallel.mesh import make_mesh, mesh_shape

Devices = Mapping[str, int] | Mesh | None
SPLIT = (
    "split them over more devices with --config.mesh.tensor or .fsdp, "
    "or use a smaller model or --quantize=int8"
)


class Loaded(NamedTuple):
    """The fields of a `LanguageModel`."""

    denoiser: Transformer
    tokenizer: Tokenizer
    config: ConfigDict
    origin: dict[str, Any]
    auto: dict[str, Any] | None


def read_metadata(path: str | Path) -> Run | Pretrained:
    """Reads a model's config and tokenizer, without its weights."""
    is_run = in_bucket(path) or Run.exists(Path(path)) or not hub.is_pretrained(path)
    return Run.read(location(path)) if is_run else Pretrained.read(path)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose step, weights and mesh are chosen, but whose arrays are not yet read."""

    name: str
    metadata: Run | Pretrained
    config: ConfigDict
    step: Step
    weights: str | None
    mesh: Mesh | None
    quantize: bool = False  # Whether sampling is in int8.

    @classmethod
    def open(
        cls,
        path: str | Path,
        step: Step,
        weights: str | None,
        mesh: Devices,
        devices: Sequence[Any] = (),
        drafter: str | None = None,
    ) -> "Checkpoint":
        found = read_metadata(path)
        if drafter:
            if isinstance(found, Run):
                raise InputError(f"{path} is a run folder; to give it a drafter, export it first")
            found = found.with_drafter(drafter)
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
        return model_config(self.config, self.metadata.tokenizer).on(self.mesh)

    def shapes(self) -> dict[str, Any]:
        """Returns the weights' shapes and dtypes, as they are stored for sampling."""
        shape = self.shape
        shapes = {
            name: x.update(dtype=shape.precision) for name, x in abstract_params(shape).items()
        }
        return for_sampling(shape, shapes, self.quantize)

    def in_dtype(self, dtype: str | None, quantize: str | None = None) -> "Checkpoint":
        config = copy.deepcopy(self.config)
        config.model.dtype = dtype or config.model.dtype
        return dataclasses.replace(self, config=config, quantize=self.quantize or bool(quantize))

    def narrowed(self) -> "Checkpoint":
        """Resolves `auto` to bfloat16 on an accelerator, or on a CPU too small for float32."""
        device = self.shape.device
        changed = self.in_dtype(self.config.model.dtype.replace("auto", "bfloat16"))
        if self.shape.chip:
            return changed
        size = held_bytes(self.shapes())
        # A tenth of the memory is left for sampling.
        if size <= 0.9 * capacity(device) or held_bytes(changed.shapes()) == size:
            return self
        say(f"Using bfloat16, since float32 would take {gigabytes(size)}.")
        return changed

    def fitted(self) -> "Checkpoint":
        """Resolves the dtype, and raises before any download if the weights cannot fit."""
        narrowed = self.narrowed()
        size, room = held_bytes(narrowed.shapes()), capacity(self.shape.device)
        if size > room:
            raise InputError(
                f"out of memory: the weights of {self.name} take {gigabytes(size)} on a device "
                f"that has room for {gigabytes(room)}; {SPLIT}"
            )
        return narrowed

    @property
    def rounds_for_speed(self) -> bool:
        """Whether `auto` chose bfloat16 on a CPU, although the weights fit in float32."""
        shape = self.shape
        if (shape.dtype, shape.precision, shape.device.platform) != ("auto", "bfloat16", "cpu"):
            return False
        return held_bytes(abstract_params(shape)) <= 0.9 * capacity(shape.device)

    def read(self, dtype: str = "", unstack: bool = False) -> Loaded:
        """Reads the weights. `unstack` is for sampling, and casts a run to its compute dtype."""
        found, own_dtype = self.metadata, self.shape.precision
        if isinstance(found, Pretrained):
            config, params = found.load(
                self.config, dtype or own_dtype, self.mesh, unstack, self.quantize
            )
            return dataclasses.replace(self, config=config)._loaded(params, None)
        assert self.weights is not None
        run_dtype = own_dtype if unstack else ""
        step, params = read_weights(found, self.step, self.weights, self.mesh, run_dtype)
        params = for_sampling(self.shape, params, self.quantize) if unstack else params
        return self._loaded(params, step)

    def planned(self) -> Loaded:
        """Returns what `read` would for sampling, with abstract shapes in place of the weights."""
        step = None
        if isinstance(run := self.metadata, Run):  # It needs no checkpoint to be planned.
            step = chosen_step(run, saved_steps(run) or [run.config.train.steps], self.step)
        return self._loaded(self.shapes(), step)

    def _loaded(self, params: dict[str, Any], step: int | None) -> Loaded:
        found, config = self.metadata, self.config
        origin = {"path": self.name, "step": step, "weights": self.weights}
        origin["data_sha256"] = found.data_fingerprint
        if isinstance(found, Run):
            assert step is not None and self.weights is not None
            config, auto = config_at(config, step), read_auto(found.path, step, self.weights)
        else:
            folder = found.folder
            auto = hub.read_json(folder / hub.OWN).get("auto")
            origin |= {"drafter": found.drafter.name} if found.drafter else {}
            origin |= {"revision": folder.name} if folder.parent.name == "snapshots" else {}
        return Loaded(with_params(self.shape, params), found.tokenizer, config, origin, auto)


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
