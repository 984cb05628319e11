"""Imports a model from a Hugging Face folder, without running its code or unpickling anything."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm.checkpoints import hub
from mdlm.checkpoints.convert.configs import Fields, require
from mdlm.checkpoints.convert.families import FAMILIES, OURS, Family
from mdlm.checkpoints.convert.kinds import kind_fields, with_known_fields
from mdlm.checkpoints.convert.tensors import read_params
from mdlm.checkpoints.convert.vocabulary import pretrained_tokenizer
from mdlm.checkpoints.run_folder import FORMAT, model_config
from mdlm.core.config import complete, flatten
from mdlm.core.errors import InputError, check_format, explained
from mdlm.data.tokenizers import Tokenizer, tokenizer_from_json

_LENGTHS = "n_positions", "max_sequence_length", "max_position_embeddings"


class Pretrained(NamedTuple):
    repository: hub.Repository
    family: Family
    config: ConfigDict
    tokenizer: Tokenizer
    rows: int  # The number of rows in the checkpoint's embedding table.
    data_fingerprint: str = ""  # Set only for models that mdlm exported.

    @classmethod
    def read(cls, name: str | Path) -> "Pretrained":
        """Reads the config, and then the tokenizer. No weights are downloaded yet."""
        repository = hub.Repository.open(name)
        repository.fetch(hub.OWN)
        folder = repository.folder
        theirs, own = hub.read_json(folder / hub.CONFIG), hub.read_json(folder / hub.OWN)
        kind = theirs.get("model_type")
        damage = f"the config of {name} is incomplete or damaged", "fetch it again"
        with explained(*damage, KeyError, TypeError, ValueError, AttributeError):
            if own:
                check_format(folder, own["format"], FORMAT)
                tokenizer, config = tokenizer_from_json(own["tokenizer"]), own["config"]
                parts = complete(flatten(config)), tokenizer, tokenizer.size, own["data_sha256"]
                return cls(repository, FAMILIES.get(str(kind), OURS), *parts)
            fields, rows = _read_config(name, theirs)
        repository.fetch("generation_config.json")
        theirs = with_known_fields(name, theirs)
        tokenizer = pretrained_tokenizer(repository.fetch_tokenizer(), theirs, rows)
        config = complete(fields | kind_fields(name, theirs, tokenizer))
        return cls(repository, FAMILIES[str(kind)], config, tokenizer, rows)

    def params(self, dtype: str, mesh: Mesh | None = None, unstack: bool = False) -> dict[str, Any]:
        model, folder = model_config(self.config, self.tokenizer), self.repository.fetch_weights()
        return read_params(folder, self.family, model.on(mesh), dtype, self.rows, unstack)


def _read_config(name: str | Path, theirs: Mapping[str, Any]) -> tuple[Fields, int]:
    try:
        if (kind := theirs.get("model_type")) not in FAMILIES:
            raise InputError(f"model_type={kind!r} is not among {', '.join(FAMILIES)}")
        require(theirs, quantization_config=None)
        fields = {f"model.{field}": value for field, value in FAMILIES[kind].read(theirs).items()}
    except InputError as error:
        raise InputError(f"the config.json of {name}: {error}; use another model") from None
    length = next((theirs[field] for field in _LENGTHS if field in theirs), 2048)
    fields |= {"data.length": length, "data.answer_length": min(length, 128)}
    fields |= {"data.tokenizer": "pretrained", "data.held_out": 0.0}
    return fields, theirs.get("embedding_size") or theirs["vocab_size"]
