"""Reads a PEFT LoRA adapter, and merges it into its base model's tensors as they are read."""

import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mdlm.checkpoints import hub
from mdlm.checkpoints.checksums import verify_checksums
from mdlm.checkpoints.convert.families import Family
from mdlm.checkpoints.convert.stored import Files, StoredTensor, stored_tensors
from mdlm.core.errors import InputError, explained

# The fields that we apply, that the stored tensors already reflect, or that only affect training.
# Any other field must be off, so that a variant of LoRA is never run as the plain one.
_ACCEPTED = {
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "fan_in_fan_out", "ensure_weight_tying"),
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
# The other initializations, such as PiSSA's, also change the base model's weights.
_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal"
_FACTOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|(embedding)_[AB])")
# PEFT's wrappers hold the base model's own module under the first two names, or a trained copy.
_ORIGINAL, _COPY = re.compile(r"\.(base_layer|original_module)(?=\.)"), ".modules_to_save"
_MERGE = "merge the adapter with PEFT's merge_and_unload(), and use the merged model"


class Adapter(NamedTuple):
    repository: hub.Repository
    config: Mapping[str, Any]

    @classmethod
    def find(cls, repository: hub.Repository) -> "Adapter | None":
        """Returns the repository's adapter, if it has one. No weights are downloaded yet."""
        if not repository.holds_adapter():
            return None
        path = repository.folder / hub.ADAPTER_CONFIG
        config = hub.read_json(path)
        refused = [field for field, value in config.items() if value and field not in _ACCEPTED]
        if config.get("init_lora_weights", True) not in _INITIALIZATIONS:
            refused.insert(0, "init_lora_weights")
        if config.get("peft_type") != "LORA":
            raise InputError(
                f"{path} has peft_type={config.get('peft_type')!r}; use a LORA adapter"
            )
        if refused:
            field = refused[0]
            raise InputError(f"{path}: {field}={config[field]!r:.80} is not supported; {_MERGE}")
        return cls(repository, config)

    @property
    def folder(self) -> Path:
        return self.repository.folder

    @property
    def own(self) -> dict[str, Any]:
        """What `mdlm-export --adapter` recorded. It is empty for any other adapter."""
        self.repository.fetch(hub.OWN)
        return own if "base" in (own := hub.read_json(self.folder / hub.OWN)) else {}

    @property
    def base(self) -> str:
        """The name of the base model: a local folder if there is one, and otherwise `hf:NAME`."""
        name = str(self.config.get("base_model_name_or_path") or "")
        for path in (Path(name), self.folder / name):
            if name and (path / hub.CONFIG).is_file():
                return str(path)
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise InputError(
                f"the base model {name!r} of {self.folder} is not found; set "
                f"base_model_name_or_path in its {hub.ADAPTER_CONFIG} to a folder or a Hub name"
            )
        revision = self.config.get("revision")
        return f"hf:{name}@{revision}" if revision else f"hf:{name}"

    def rows(self, family: Family) -> int | None:
        """Returns the size of the adapter's own embedding table, which may have been resized."""
        table, tensors = family.place("embedding", None), self._tensors().items()
        own = (x for name, x in tensors if table and _module_tensor(name) == table.name)
        return next((x.shape[0] for x in own if x.shape), None)

    def apply(self, files: Files, tied: bool) -> None:
        """Makes `files` give the adapted weights. `tied` says whether the base model is tied."""
        tensors = self._tensors()
        factors = {name: found for name in tensors if (found := _FACTOR.fullmatch(name))}
        # Original modules come first, so that their trained copies replace them.
        for name in sorted(tensors.keys() - factors, key=lambda x: (not _ORIGINAL.search(x), x)):
            key = self._target(files, _module_tensor(name), name)
            shared = tied and key in files.tables and _ORIGINAL.search(name)
            files.tensors |= dict.fromkeys(files.tables if shared else [key], tensors[name])
        for name, found in factors.items():
            module, embedding = found.groups()
            key = self._target(files, f"{module}.weight", name)
            # Embeddings and GPT-2's layers are stored [in, out], and other matrices [out, in].
            transposed = bool(embedding) or not (files.family.transposed or key in files.tables)
            shape = files.tensors[key].shape[:: -1 if transposed else 1]
            rank, scale = self._rank_and_scale(module)
            pattern = f"{module}.lora_embedding_{{}}" if embedding else f"{module}.lora_{{}}.weight"
            a = self._factor(tensors, pattern.format("A"), (rank, *shape[1:]))
            b = self._factor(tensors, pattern.format("B"), (shape[0], rank))
            files.updates[key] = functools.partial(_update, a, b, scale, transposed)

    def _tensors(self) -> dict[str, StoredTensor]:
        self.repository.fetch(hub.ADAPTER_WEIGHTS, optional=False)
        verify_checksums(self.folder, [hub.ADAPTER_WEIGHTS], "export or fetch it again")
        path = self.folder / hub.ADAPTER_WEIGHTS
        if not (tensors := stored_tensors(path)):
            raise InputError(f"{path} has no tensors; save the adapter again")
        return {x.name.removeprefix("base_model.model."): x for x in tensors}

    def _target(self, files: Files, target: str, name: str) -> str:
        if files.key(target) not in files.tensors:
            raise InputError(
                f"{self.folder}: the tensor {name} has no place in {self.base}; "
                "use a plain LoRA adapter that was trained on that language model"
            )
        return files.key(target)

    def _factor(
        self, tensors: Mapping[str, StoredTensor], name: str, shape: tuple[int, ...]
    ) -> StoredTensor:
        if name in tensors and tensors[name].shape == shape:
            return tensors[name]
        found = f"has the shape {tensors[name].shape}" if name in tensors else "is missing"
        raise InputError(
            f"{self.folder}: the tensor {name} {found}, and its rank and {self.base} imply "
            f"{shape}; use the adapter's own config and base model"
        )

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        def setting(field: str, patterns: str) -> Any:
            values = (self.config.get(patterns) or {}).items()
            matching = (x for key, x in values if re.match(rf"(.*\.)?({key})$", module))
            return next(matching, self.config.get(field, 8))

        with explained(f"{self.folder / hub.ADAPTER_CONFIG} has a bad rank or alpha", "correct it"):
            rank, alpha = int(setting("r", "rank_pattern")), setting("lora_alpha", "alpha_pattern")
            return rank, alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)


def _module_tensor(name: str) -> str:
    """Returns the name of the base model's tensor that a whole tensor of the adapter replaces."""
    return _ORIGINAL.sub("", name).replace(_COPY, "")


def _update(
    a: StoredTensor, b: StoredTensor, scale: float, transposed: bool
) -> Float[np.ndarray, "m n"]:
    update = (scale * b.read().astype(np.float32)) @ a.read().astype(np.float32)
    return update.T if transposed else update
