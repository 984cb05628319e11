"""The folder of a pretrained model or tokenizer: local, bundled, or `hf:NAME[@revision]`."""

import json
from pathlib import Path
from typing import Any

from mdlm.data.files import read_text
from mdlm.errors import InputError, explained

# All that is ever read. No code is, and nothing pickled.
TOKENIZER_FILES = [
    *("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", "chat_template.jinja"),
    *("tokenizer_config.json", "special_tokens_map.json"),
]
MODEL_FILES = [
    *TOKENIZER_FILES,
    *("config.json", "generation_config.json", "model.safetensors.index.json"),
    *("model.safetensors", "model-*.safetensors", "mdlm.safetensors", "mdlm.json"),
]


def is_pretrained(name: str | Path) -> bool:
    """As against a run folder."""
    return str(name).startswith("hf:") or (_local(name) / "config.json").is_file()


def _local(name: str | Path) -> Path:
    """A folder of the user's comes before a bundled model of the same name."""
    bundled = Path(__file__).parent / "bundled"
    return bundled / name if str(name) == "tiny-sudoku" and not Path(name).exists() else Path(name)


def find_folder(name: str | Path, files: list[str]) -> Path:
    """Downloads those of `files` that the cache lacks."""
    spec = str(name).removeprefix("hf:")
    if spec == str(name) or Path(spec, "config.json").is_file():
        return _local(spec)
    import huggingface_hub  # Slow to import, and seldom needed.

    repository, _, revision = spec.partition("@")
    fix = "check the name, the network and `hf auth login`, or name a local copy of its folder"
    with explained(f"cannot download {name}", fix):  # It raises its HTTP client's kinds too.
        options: dict[str, Any] = {"revision": revision or None, "allow_patterns": files}
        return Path(huggingface_hub.snapshot_download(repository, **options))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(read_text(path))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object; fetch or export it again") from error
