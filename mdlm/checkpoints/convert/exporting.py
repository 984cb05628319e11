"""Exports a model as a Hugging Face folder, in the layout of the family that matches it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ml_collections import ConfigDict

from mdlm.checkpoints.checksums import write_checksums
from mdlm.checkpoints.convert.configs import Fields
from mdlm.checkpoints.convert.families import FAMILIES, OURS
from mdlm.checkpoints.convert.tensors import write_params
from mdlm.checkpoints.convert.vocabulary import write_tokenizer
from mdlm.checkpoints.hub import INDEX, OWN
from mdlm.checkpoints.run_folder import FORMAT
from mdlm.core.config import complete, flatten
from mdlm.core.drafts import draft_folder
from mdlm.core.errors import InputError, write_failure
from mdlm.core.writing import write_file
from mdlm.data.tokenizers import Tokenizer
from mdlm.model import lora
from mdlm.model.config import ARCHITECTURE
from mdlm.model.params import params_of
from mdlm.model.transformer import Transformer
from mdlm.sampling import Denoiser


def check_folder(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; name a new one")


@runtime_checkable
class Exportable(Protocol):
    """The parts of a `LanguageModel` that an export stores."""

    @property
    def denoiser(self) -> Denoiser: ...
    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def config(self) -> ConfigDict: ...
    @property
    def origin(self) -> dict[str, Any]: ...
    @property
    def auto(self) -> dict[str, Any] | None: ...


def export(model: Exportable, folder: Path, dtype: str = "float32") -> str:
    """Writes the model to `folder` atomically, and returns its `model_type`."""
    denoiser, tokenizer = model.denoiser, model.tokenizer
    assert isinstance(denoiser, Transformer)
    check_folder(folder)
    kind, theirs = _their_config(denoiser)
    family, eos = FAMILIES.get(kind, OURS), tokenizer.eos_id
    ids = {"eos_token_id": eos, "pad_token_id": eos, "bos_token_id": tokenizer.roles.bos_id}
    theirs |= ids | {"mask_token_id": tokenizer.mask_id, "vocab_size": tokenizer.size}
    theirs |= {"block_size": 0} if kind.startswith("a2d-") else {}
    theirs |= {"architectures": [family.architecture], "dtype": dtype}
    theirs |= {} if "n_positions" in theirs else {"max_position_embeddings": denoiser.config.window}
    own = own_record(model) | {"tokenizer": tokenizer.to_json()}
    generation = ids | {"eos_token_id": tokenizer.stops, "suppress_tokens": [tokenizer.mask_id]}

    with writing(folder), draft_folder(folder) as draft:
        shards = write_params(
            draft, family, lora.merged(denoiser.config, params_of(denoiser)), dtype
        )
        files: dict[str, Any] = {
            "config.json": theirs,
            OWN: own,
            "generation_config.json": generation,
        }
        files |= {INDEX: {"metadata": {}, "weight_map": shards}} if shards else {}
        for name, content in files.items():
            write_file(draft / name, json.dumps(content, indent=None if name == OWN else 1) + "\n")
        write_tokenizer(tokenizer, draft)
        write_checksums(draft, draft.glob("*.safetensors"))
    return kind


def own_record(model: Exportable) -> dict[str, Any]:
    """Returns what every export's mdlm.json holds. Any LoRA is merged by the time it is used."""
    config = complete(flatten(model.config) | {"model.lora_rank": 0})
    own = {"format": FORMAT, "data_sha256": model.origin.get("data_sha256", "")}
    return own | {"config": json.loads(config.to_json()), "auto": model.auto}


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Reports a failed write by the name that its file would have had in `folder`."""
    try:
        yield
    except OSError as error:
        path = Path(error.filename or folder)
        where = folder / path.name if path.suffix in (".safetensors", ".json", ".jinja") else folder
        raise InputError(f"{write_failure(where, error)}. Nothing was exported") from error


def reader_note(kind: str) -> str:
    """Says who can read an export of that `model_type`, if `transformers` alone cannot."""
    if kind not in FAMILIES:
        return "Only mdlm can read it, since no published family has this architecture."
    remote = kind == "Dream" or kind.startswith("a2d-")
    return "`transformers` needs the code of that family's authors to read it." * remote


def _their_config(denoiser: Transformer) -> tuple[str, Fields]:
    """Returns the `model_type` and config of the first family that can express this model."""
    config = denoiser.config
    ours = _canonical(vars(config))
    # Other libraries would silently run these models as plain ones, and produce nonsense.
    plain = not (config.history or config.self_conditioning)
    plain &= config.causal or (not config.block_size and config.noise == "mask")
    for kind, family in FAMILIES.items():
        if plain and family.write and family.causal == config.causal:
            theirs = {"model_type": kind, **family.write(ours)}
            read = complete({f"model.{k}": v for k, v in family.read(theirs).items()})
            if _canonical(read.model.to_dict()) == ours:
                return kind, theirs
    return "mdlm", {"model_type": "mdlm"}


def _canonical(model: Fields) -> Fields:
    return {field: model[field] for field in (*ARCHITECTURE, "shift")} | {
        "kv_heads": model["kv_heads"] or model["heads"],
        "head_width": model["head_width"] or model["width"] // model["heads"],
        "biases": sorted(model["biases"]),
    }
