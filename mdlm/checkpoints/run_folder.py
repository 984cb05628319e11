"""Reads and writes a run folder's metadata: format version, config, tokenizer and data hash."""

import dataclasses
import json
import re
from typing import Any

import jax
from ml_collections import ConfigDict

from mdlm.core.config import complete, flatten
from mdlm.core.errors import InputError, check_format, explained
from mdlm.core.paths import Location
from mdlm.core.writing import write_file
from mdlm.data.tokenizers import Tokenizer, tokenizer_from_json
from mdlm.model.config import DrafterConfig, ModelConfig, compute_dtype
from mdlm.objectives.choose import trained_abilities, trained_noise

FORMAT = 1
_RUN, _TOKENIZER, AUTO = "run.json", "tokenizer.json", "auto.json"
LOGS = ("metrics.jsonl", "samples.jsonl", "rounds.jsonl")
CONTENTS = (_RUN, _TOKENIZER, "checkpoints", *LOGS, AUTO)
# The fields that may change when a run resumes. Data is checked by its content, not its path.
_MAY_CHANGE = re.compile(
    r"data\.(path|validation_path|answer_length)|model\.(remat|unroll)"
    r"|(mesh|sampler)\..*|task\.(scorer|judge)|train\.(?!batch_size).*"
)


def model_config(config: ConfigDict, tokenizer: Tokenizer) -> ModelConfig:
    length, drafter = config.data.length, config.drafter
    return ModelConfig(
        vocab_size=tokenizer.size,
        mask_id=tokenizer.mask_id,
        drafter=DrafterConfig(window=length, **drafter) if drafter.layers else None,
        noise=trained_noise(config),
        trained=trained_abilities(config),
        **{**config.model, "window": config.model.window or length},
    )


@dataclasses.dataclass(frozen=True)
class Run:
    path: Location
    config: ConfigDict
    tokenizer: Tokenizer
    data_fingerprint: str
    frozen_config: ConfigDict | None = None  # The config of the teacher, or of the `init` run.
    precision: str = ""  # What a stored run trains in, or `auto` if it recorded nothing.

    @property
    def model_config(self) -> ModelConfig:
        return model_config(self.config, self.tokenizer)

    def trains_in(self, dtype: str) -> str:
        """Resolves a `model.dtype` for this run. On a CPU, `auto` is what the run began in."""
        if dtype != "auto" or jax.default_backend() != "cpu":
            return compute_dtype(dtype, self.config.model.width)
        return self.precision.replace("auto", "float32") or self.model_config.precision

    def in_precision(self, model: ModelConfig) -> ModelConfig:
        """Returns the run's model or its teacher, with its dtype resolved."""
        return dataclasses.replace(model, dtype=self.trains_in(model.dtype))

    @staticmethod
    def exists(path: Location) -> bool:
        return (path / _RUN).is_file()

    @classmethod
    def has_begun(cls, path: Location) -> bool:
        """Returns whether a run has begun. One that was killed in its first `write` has not."""
        return cls.exists(path) and any((path / name).exists() for name in CONTENTS[1:])

    @classmethod
    def read(cls, path: Location) -> "Run":
        if not cls.exists(path):
            cause = f"has no {_RUN}" if path.exists() else "does not exist"
            raise InputError(f"the run folder {path} {cause}; name the --workdir of a training run")
        damage = f"the run folder {path} is damaged", f"restore its {_RUN} and {_TOKENIZER}"
        with explained(*damage, OSError, ValueError, KeyError, TypeError):
            stored = json.loads((path / _RUN).read_bytes())
            check_format(path, stored["format"], FORMAT)
            tokenizer = tokenizer_from_json(json.loads((path / _TOKENIZER).read_bytes()))
            frozen = complete(flatten(stored["frozen"])) if "frozen" in stored else None
            config = complete(flatten(stored["config"]))
            precision = stored.get("precision") or config.model.dtype
            return cls(path, config, tokenizer, stored["data_sha256"], frozen, precision)

    @classmethod
    def resumable(cls, path: Location, config: ConfigDict) -> "Run | None":
        """Returns the run in `path` that `config` would resume, or None if the folder is free."""
        if not cls.exists(path):
            taken = [name for name in CONTENTS if (path / name).exists()]
            if path.is_file() or taken:
                cause = f"holds a {taken[0]} that is not from mdlm" if taken else "is a file"
                raise InputError(f"{path} {cause}; name a new --workdir")
            return None
        if not cls.has_begun(path):
            return None
        run = cls.read(path)
        then, now = flatten(run.config), flatten(config)
        for fields in (then, now):  # Naming what `auto` chose is no change.
            fields["model.dtype"] = run.trains_in(fields["model.dtype"])
        changes = [
            f"{field} was {then.get(field)!r:.40} and is now {now.get(field)!r:.40}"
            for field in now | then
            if not _MAY_CHANGE.fullmatch(field) and then.get(field) != now.get(field)
        ]
        if changes:
            more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
            raise InputError(
                f"the run folder {path} was made with another config ({', '.join(changes[:3])}"
                f"{more}); use its config, or start from its weights with --config.init={path} "
                "in a new --workdir"
            )
        return run

    def write(self) -> None:
        config = json.loads(self.config.to_json())
        stored = {"format": FORMAT, "data_sha256": self.data_fingerprint, "config": config}
        stored["precision"] = self.trains_in(self.config.model.dtype)
        if self.frozen_config:
            stored["frozen"] = json.loads(self.frozen_config.to_json())
        write_file(self.path / _RUN, json.dumps(stored, indent=1) + "\n")
        write_file(self.path / _TOKENIZER, json.dumps(self.tokenizer.to_json()) + "\n")


def _stored_autos(path: Location) -> dict[str, Any]:
    try:
        return dict(json.loads((path / AUTO).read_bytes())) if (path / AUTO).exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path / AUTO} is damaged; delete it, and calibrate again") from error


def read_auto(path: Location, step: int, weights: str) -> dict[str, Any] | None:
    """Returns the sampler that calibration chose for exactly this step and weights, or None."""
    return _stored_autos(path).get(f"{step}/{weights}")


def write_auto(path: Location, step: int, weights: str, choice: dict[str, Any]) -> None:
    stored = _stored_autos(path) | {f"{step}/{weights}": choice}
    write_file(path / AUTO, json.dumps(stored, indent=1) + "\n")
