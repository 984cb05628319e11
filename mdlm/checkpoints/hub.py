"""Locates a pretrained model's or tokenizer's files: local, bundled, or `hf:NAME[@revision]`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from mdlm.checkpoints.checksums import CHECKSUMS
from mdlm.core.errors import InputError, explained
from mdlm.core.progress import say_once
from mdlm.data.files import read_text

CONFIG, INDEX, WHOLE = "config.json", "model.safetensors.index.json", "model.safetensors"
OWN = "mdlm.json"  # In an export: our config and tokenizer.
EXTRA = "mdlm.safetensors"  # In an export: the tensors that its family lacks.
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CONFIGS = CONFIG, ADAPTER_CONFIG
_TOKENIZER_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
_MERGES = "vocab.json", "merges.txt", "added_tokens.json"
# Only these files and the shards in the index are ever read. None is code or a pickle.
MODEL_FILES = (
    *(CONFIG, "generation_config.json", "tokenizer.json", *_MERGES, *_TOKENIZER_SETTINGS),
    *(INDEX, WHOLE, OWN, EXTRA, CHECKSUMS, ADAPTER_CONFIG, ADAPTER_WEIGHTS),
)
_FIX = "check the name, the network and `hf auth login`, or name a local copy of its folder"


def is_pretrained(name: str | Path) -> bool:
    """Returns whether `name` is a pretrained model rather than a run folder."""
    return str(name).startswith("hf:") or _has_config(_local(name))


def _has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIGS)


def _local(name: str | Path) -> Path:
    """Returns the local path. A user's folder takes priority over a bundled model of that name."""
    bundled = {x.name: x for x in (Path(__file__).parents[1] / "bundled").iterdir()}
    return Path(name) if Path(name).exists() else bundled.get(str(name), Path(name))


class Repository(NamedTuple):
    """A model's folder. If it is on the Hub, each file is downloaded when it is first needed."""

    folder: Path
    name: str = ""  # The repository's name on the Hub. Empty for a local folder.
    revision: str | None = None
    cached: bool = False  # Whether an earlier download got as far as the tokenizer or the weights.

    @classmethod
    def open(cls, spec: str | Path, markers: Iterable[str] = _CONFIGS) -> "Repository":
        """Opens a repository. It downloads only the first of `markers` found, to pin the commit."""
        name = str(spec).removeprefix("hf:")
        if name == str(spec) or _has_config(Path(name)):
            return cls(_local(name))
        name, _, revision = name.partition("@")
        markers, remote = list(markers), cls(Path(), name, revision or None)
        for marker in markers:
            if path := remote._download(marker, cached_is_enough=marker != markers[-1]):
                earlier = [*path.parent.glob("*.safetensors"), *path.parent.glob("tokenizer_*")]
                return remote._replace(folder=path.parent, cached=bool(earlier))
        raise InputError(f"cannot download the {' or '.join(markers)} of {spec}; {_FIX}")

    def fetch(self, *files: str, optional: bool = True) -> bool:
        """Downloads those of `files` that exist and are not cached. Returns whether all exist.

        If the Hub is out of reach, an `optional` file that an earlier download lacks is absent.
        """
        for file in files if self.name else ():
            if not (self.folder / file).exists():
                path = self._download(file, cached_is_enough=optional and self.cached)
                if path and path != self.folder / file:
                    raise InputError(f"hf:{self.name} changed during the download; run it again")
        return all((self.folder / file).exists() for file in files)

    def holds_adapter(self) -> bool:
        """Returns whether this is a PEFT adapter. A whole model beside one takes priority."""
        if not self.fetch(ADAPTER_CONFIG):
            return False
        if whole := self.fetch(CONFIG) and (self.fetch(INDEX) or self.fetch(WHOLE)):
            say_once(
                f"{self.folder} holds a whole model, so the adapter beside it is ignored; "
                "to apply the adapter, move it to a folder of its own"
            )
        return not whole

    def fetch_tokenizer(self) -> Path:
        if not self.fetch("tokenizer.json"):
            self.fetch(*_MERGES)
        self.fetch(*_TOKENIZER_SETTINGS)
        return self.folder

    def fetch_weights(self) -> Path:
        if (self.folder / OWN).exists():
            self.fetch(EXTRA, CHECKSUMS)
        if not (self.folder / WHOLE).exists():
            self.fetch(INDEX)
        self.fetch(*shard_names(self.folder), optional=False)
        return self.folder

    def _download(self, file: str, cached_is_enough: bool) -> Path | None:
        """Downloads a file and returns its path.

        Returns None if there is no such file, or if the Hub is unreachable and the cache is enough.
        """
        import huggingface_hub  # Slow to import, and seldom needed.

        with explained(f"cannot download hf:{self.name}", _FIX):  # Also its HTTP client's errors.
            try:
                path = huggingface_hub.hf_hub_download(self.name, file, revision=self.revision)
            except huggingface_hub.errors.EntryNotFoundError as error:
                # A mirror's plain 404 is raised as a failed connection, with the 404 as its cause.
                responses = (getattr(each, "response", None) for each in (error, error.__cause__))
                missing = any(getattr(each, "status_code", 0) == 404 for each in responses)
                if missing or cached_is_enough or huggingface_hub.constants.HF_HUB_OFFLINE:
                    return None
                raise
        return Path(path)


def shard_names(folder: Path) -> list[str]:
    """Returns the names of the files that hold a model's weights."""
    shards = read_json(folder / INDEX).get("weight_map", {"": WHOLE}).values()
    return sorted({Path(shard).name for shard in shards})


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty dict if the file does not exist."""
    try:
        return dict(json.loads(read_text(path))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object; fetch or export it again") from error
