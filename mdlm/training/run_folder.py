"""A run folder's description of itself: format version, config, tokenizer and data."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import filelock
from ml_collections import ConfigDict

from mdlm.config import complete, flatten
from mdlm.data.files import write_file
from mdlm.data.tokenizers import Tokenizer, tokenizer_from_json
from mdlm.errors import InputError, describe
from mdlm.model.transformer import ModelConfig

FORMAT = 1
_RUN, _TOKENIZER, _LOCK = "run.json", "tokenizer.json", ".lock"
CONTENTS = (_RUN, _TOKENIZER, "checkpoints", "metrics.jsonl", "samples.jsonl")
# What may differ when a run resumes. The data's content is checked, and not its path.
_MAY_CHANGE = (
    *("data.path", "mesh.", "sampler.", "model.remat", "model.unroll", "train.accumulation"),
    *("train.steps", "train.log_every", "train.checkpoint_every", "train.keep_checkpoints"),
    *("train.validate_every", "train.validation_rows", "train.samples"),
)


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    config: ConfigDict
    tokenizer: Tokenizer
    data_fingerprint: str

    @property
    def model_config(self) -> ModelConfig:
        tokenizer = self.tokenizer
        return ModelConfig(
            vocab_size=tokenizer.size, mask_id=tokenizer.mask_id, **self.config.model
        )

    @classmethod
    def read(cls, path: Path) -> "Run":
        if not (path / _RUN).is_file():
            cause = f"has no {_RUN}" if path.exists() else "does not exist"
            raise InputError(f"the run folder {path} {cause}; name the --workdir of a training run")
        try:
            stored = json.loads((path / _RUN).read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {stored['format']}, and this version reads up to {FORMAT}; "
                    "upgrade mdlm"
                )
            tokenizer = tokenizer_from_json(json.loads((path / _TOKENIZER).read_bytes()))
            return cls(path, complete(flatten(stored["config"])), tokenizer, stored["data_sha256"])
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"the run folder {path} is damaged ({describe(error)}); "
                f"restore its {_RUN} and {_TOKENIZER}"
            ) from error

    @classmethod
    def resumable(cls, path: Path, config: ConfigDict) -> "Run | None":
        """The run that `config` would continue in `path`, or None if the folder is free."""
        if not (path / _RUN).exists():
            taken = [name for name in CONTENTS if (path / name).exists()]
            if path.is_file() or taken:
                cause = f"holds a {taken[0]} that is not from mdlm" if taken else "is a file"
                raise InputError(f"{path} {cause}; name a new --workdir")
            return None
        run = cls.read(path)
        then, now = flatten(run.config), flatten(config)
        changes = [
            f"{field} was {then[field]!r:.40} and is now {value!r:.40}"
            for field, value in now.items()
            if not field.startswith(_MAY_CHANGE) and then[field] != value
        ]
        if changes:
            more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
            raise InputError(
                f"the run folder {path} was made with another config ({', '.join(changes[:3])}"
                f"{more}); use its config, or a new --workdir"
            )
        return run

    def write(self) -> None:
        config = json.loads(self.config.to_json())
        stored = {"format": FORMAT, "data_sha256": self.data_fingerprint, "config": config}
        write_file(self.path / _RUN, json.dumps(stored, indent=1) + "\n")
        write_file(self.path / _TOKENIZER, json.dumps(self.tokenizer.to_json()) + "\n")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other training jobs out. The lock ends with the process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"another job is training in {self.path}; stop it, or name a new --workdir"
            ) from None
        with lock:
            yield
