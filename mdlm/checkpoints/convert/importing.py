"""Imports a model from a Hugging Face folder, without running its code or unpickling anything."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh
from ml_collections import ConfigDict

from mdlm.checkpoints import hub
from mdlm.checkpoints.checksums import CHECKSUMS, verify_checksums
from mdlm.checkpoints.convert.adapters import Adapter
from mdlm.checkpoints.convert.bases import fingerprint_of_files
from mdlm.checkpoints.convert.configs import Fields, require
from mdlm.checkpoints.convert.drafters import StoredDrafter
from mdlm.checkpoints.convert.families import FAMILIES, OURS, Family
from mdlm.checkpoints.convert.kinds import kind_fields, with_known_fields
from mdlm.checkpoints.convert.stored import Files
from mdlm.checkpoints.convert.tensors import read_params
from mdlm.checkpoints.convert.vocabulary import adapted_tokenizer, pretrained_tokenizer
from mdlm.checkpoints.run_folder import FORMAT, model_config
from mdlm.core.config import complete, flatten
from mdlm.core.errors import InputError, check_format, explained, located
from mdlm.core.progress import say_once
from mdlm.data import chat
from mdlm.data.tokenizers import Tokenizer, tokenizer_from_json
from mdlm.model.storage import Storage

_LENGTHS = "n_positions", "max_sequence_length", "max_position_embeddings"


class Pretrained(NamedTuple):
    repository: hub.Repository  # With an adapter, this is its base model.
    family: Family
    config: ConfigDict
    tokenizer: Tokenizer
    rows: int  # The number of rows in the checkpoint's embedding table.
    data_fingerprint: str = ""  # Set only for models that mdlm exported.
    adapter: Adapter | None = None
    drafter: StoredDrafter | None = None
    name: str = ""  # As the user gave it. With a drafter, it is the target's.

    @classmethod
    def read(cls, name: str | Path) -> "Pretrained":
        """Reads the config, and then the tokenizer. Only an adapter's weights are downloaded."""
        repository = hub.Repository.open(name)
        if drafter := StoredDrafter.find(str(name), repository):
            return cls._target_of(drafter).with_drafter(name)
        if not (adapter := Adapter.find(repository)):
            return cls._read(name, repository, None)._replace(name=str(name))
        base = adapter.base
        with located(f"the adapter {name}"):
            found = cls._read(base, hub.Repository.open(base, [hub.CONFIG]), adapter)
        if not (own := adapter.own):
            return found._replace(name=str(name))
        with explained(
            f"the {hub.OWN} of {name} is damaged", "fetch it again", KeyError, TypeError
        ):
            check_format(adapter.folder, own["format"], FORMAT)
            return found._replace(
                config=complete(flatten(own["config"])),
                tokenizer=chat.with_template(found.tokenizer, **own["chat"]),
                data_fingerprint=own["data_sha256"],
                name=str(name),
            )

    @classmethod
    def _target_of(cls, drafter: StoredDrafter) -> "Pretrained":
        beside = f"--checkpoint=TARGET --drafter={drafter.name}"
        if not (target := drafter.own.get("base", {}).get("name")):
            raise InputError(f"{drafter.name} is a drafter that names no target; use {beside}")
        if not hub.is_pretrained(target):
            raise InputError(f"the target {target} of {drafter.name} is gone; use {beside}")
        try:
            return cls.read(target)
        except InputError as error:
            raise InputError(f"the target of {drafter.name}: {error}, as in {beside}") from None

    def with_drafter(self, name: str | Path) -> "Pretrained":
        drafter = StoredDrafter.find(str(name), hub.Repository.open(name, [hub.CONFIG]))
        if drafter is None:
            raise InputError(
                f"{name} is not a drafter's folder; name a DFlash or DSpark model, or export your "
                "own with mdlm-export --adapter"
            )
        return self._replace(config=drafter.config(self.config, self.name), drafter=drafter)

    @classmethod
    def _read(
        cls, name: str | Path, repository: hub.Repository, adapter: Adapter | None
    ) -> "Pretrained":
        repository.fetch(hub.OWN)
        folder = repository.folder
        theirs, own = hub.read_json(folder / hub.CONFIG), hub.read_json(folder / hub.OWN)
        family = FAMILIES.get(str(theirs.get("model_type")), OURS)
        damage = f"the config of {name} is incomplete or damaged", "fetch it again"
        with explained(*damage, KeyError, TypeError, ValueError, AttributeError):
            if own:
                check_format(folder, own["format"], FORMAT)
                tokenizer = tokenizer_from_json(own["tokenizer"])
                config, rows = complete(flatten(own["config"])), tokenizer.size
                if adapter:
                    rows = adapter.rows(family) or rows
                    folders = repository.fetch_tokenizer(), adapter.repository.fetch_tokenizer()
                    tokenizer = adapted_tokenizer(tokenizer, folders, theirs, rows)
                return cls(repository, family, config, tokenizer, rows, own["data_sha256"], adapter)
            fields, rows = _read_config(name, theirs)
        repositories = [repository, adapter.repository] if adapter else [repository]
        for each in repositories:
            each.fetch("generation_config.json")
            each.fetch_tokenizer()
        theirs, rows = with_known_fields(name, theirs), (adapter and adapter.rows(family)) or rows
        tokenizer = pretrained_tokenizer([each.folder for each in repositories], theirs, rows)
        config = complete(fields | kind_fields(name, theirs, tokenizer))
        return cls(repository, family, config, tokenizer, rows, adapter=adapter)

    @property
    def folder(self) -> Path:
        """The folder that the user named, which is the adapter's if there is one."""
        return (self.adapter or self.repository).folder

    def load(
        self, config: ConfigDict, dtype: str, mesh: Mesh | None, sampling: bool, quantize: bool
    ) -> tuple[ConfigDict, dict[str, Any]]:
        """Returns `config`, untied if the stored head differs from the table, and the weights."""
        folder = self.repository.fetch_weights()
        if (folder / hub.OWN).exists():
            fix = f"export or fetch it again, or delete {CHECKSUMS} if you changed it on purpose"
            verify_checksums(folder, [*hub.shard_names(folder), hub.EXTRA], fix)
        files = Files(folder, self.family)
        tied = config.model.tied and files.tie()
        if self.adapter:
            if _differs(files, config, self.adapter.own):
                raise InputError(
                    f"{self.adapter.base} has other weights than {self.name} was trained on; name "
                    f"the right model or revision in its {hub.ADAPTER_CONFIG}"
                )
            self.adapter.apply(files, tied)
            tied = tied and files.tie()
        if tied != config.model.tied:
            say_once(f"{self.folder} has a head that differs from its embeddings, so it is untied.")
            config = copy.deepcopy(config)
            config.model.tied = False
        model = model_config(config, self.tokenizer).on(mesh)
        if self.drafter:
            if _differs(files, config, self.drafter.own):
                raise self.drafter.mismatch(self.name, "it was trained for other weights")
            self.drafter.add_to(files, model, self.name)
        storage = Storage(model, quantize) if sampling else None
        return config, read_params(files, model, dtype, self.rows, storage)


def _differs(files: Files, config: ConfigDict, own: Mapping[str, Any]) -> bool:
    """Returns whether an export's record names a base model with other weights than `files`."""
    with explained(f"{files.folder} lacks a layer's weights", "fetch it again", KeyError):
        return bool(own) and own["base"]["sha256"] != fingerprint_of_files(
            files, config.model.layers
        )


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
