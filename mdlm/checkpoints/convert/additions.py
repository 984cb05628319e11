"""Exports only what a run added to its base model: LoRA adapters, or a drafter."""

import collections
import json
from pathlib import Path
from typing import Any

import numpy as np

from mdlm.checkpoints import hub
from mdlm.checkpoints.checksums import write_checksums
from mdlm.checkpoints.convert.bases import fingerprint_of_params
from mdlm.checkpoints.convert.drafters import MODEL_TYPE
from mdlm.checkpoints.convert.exporting import Exportable, check_folder, own_record, writing
from mdlm.checkpoints.convert.families import OURS, Family
from mdlm.checkpoints.convert.importing import Pretrained
from mdlm.checkpoints.convert.tensors import save_tensors, write_params
from mdlm.core.drafts import draft_folder
from mdlm.core.errors import InputError
from mdlm.core.writing import write_file
from mdlm.model import lora
from mdlm.model.config import ARCHITECTURE, ModelConfig
from mdlm.model.params import Params, params_of, stacked
from mdlm.model.transformer import Transformer

_WHOLE = "export the whole model, without --adapter"


def export_addition(model: Exportable, folder: Path, dtype: str = "float32") -> str:
    """Writes the adapters in PEFT's layout, or the drafter. Returns the base model's name."""
    assert isinstance(model.denoiser, Transformer)
    config, tokenizer = model.denoiser.config, model.tokenizer
    check_folder(folder)
    added, frozen = lora.split(config, params_of(model.denoiser))
    if not frozen:
        raise InputError(f"this model has neither LoRA adapters nor a drafter; {_WHOLE}")
    base = _base(model)
    name = base.name if base.name.startswith("hf:") else str(Path(base.name).resolve())
    own = own_record(model) | {"base": {"name": name, "sha256": fingerprint_of_params(frozen)}}
    own["chat"] = {"template": tokenizer.chat_template, "arguments": tokenizer.chat_template_kwargs}
    files: dict[str, Any] = {hub.OWN: own}
    with writing(folder), draft_folder(folder) as draft:
        if config.drafter:
            files[hub.CONFIG] = {"model_type": MODEL_TYPE}
            write_params(draft, OURS, added, dtype, shard_bytes=2**62)
        else:
            tensors, files[hub.ADAPTER_CONFIG] = _as_peft(config, base.family, added, name)
            tensors = {key: np.ascontiguousarray(x, dtype) for key, x in tensors.items()}
            save_tensors(draft / hub.ADAPTER_WEIGHTS, tensors)
        for file, content in files.items():
            write_file(
                draft / file, json.dumps(content, indent=None if file == hub.OWN else 1) + "\n"
            )
        write_checksums(draft, draft.glob("*.safetensors"))
    return name


def _base(model: Exportable) -> Pretrained:
    config = model.config
    if not hub.is_pretrained(config.init):
        raise InputError(
            f"the base model {config.init} is a run folder or is gone, so an adapter cannot name "
            f"it; {_WHOLE}"
        )
    base = Pretrained.read(config.init)
    alike = all(base.config.model[x] == config.model[x] for x in ARCHITECTURE if x != "tied")
    if not (alike and (config.drafter.layers or (base.family.modules and not base.adapter))):
        raise InputError(f"PEFT could not apply these adapters to {config.init}; {_WHOLE}")
    return base


def _as_peft(
    config: ModelConfig, family: Family, adapters: Params, base: str
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns PEFT's tensors and config. The adapters of a fused matrix become one of more rank."""
    from scipy.linalg import block_diag  # Slow to import, and seldom needed.

    parts: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for stem in {name.rpartition(".")[0] for name in adapters}:
        a, b = (np.asarray(adapters[f"{stem}.lora_{x}"], np.float32) for x in "ab")
        for layer in range(len(a)) if stacked(stem + ".") else [None]:
            place = family.place(f"{stem}.kernel", layer)
            assert place is not None
            factors = (a, b) if layer is None else (a[layer], b[layer])
            parts[place.name.removesuffix(".weight")][place.part] = factors
    tensors, fused = {}, dict[str, Any]()
    for module, each in sorted(parts.items()):
        downs, ups = zip(*(each[i] for i in sorted(each)), strict=True)
        tensors[f"base_model.model.{module}.lora_A.weight"] = np.hstack(downs).T
        tensors[f"base_model.model.{module}.lora_B.weight"] = block_diag(*ups).T
        fused |= {module: len(each)} if len(each) > 1 else {}
    name, _, revision = base[3:].partition("@") if base.startswith("hf:") else (base, "", "")
    return tensors, {
        "peft_type": "LORA",
        "base_model_name_or_path": name,
        "revision": revision or None,
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "rank_pattern": {module: n * config.lora_rank for module, n in fused.items()},
        "alpha_pattern": {module: n * config.lora_alpha for module, n in fused.items()},
        "target_modules": sorted(parts),
        "fan_in_fan_out": not family.transposed,
    }
