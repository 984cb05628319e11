"""Stores the records of a user's data source as a file, which is then read like any other."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mdlm.core.errors import InputError, explained
from mdlm.core.paths import cache_folder
from mdlm.core.plugins import load_plugin, users_code
from mdlm.core.progress import progress


def stored_source(name: str, settings: Mapping[str, Any], text_field: str) -> str:
    """Runs the source, and returns the path of a JSON Lines file that is named after its content.

    The source runs on every start, since only its records can show whether it has changed.
    """
    folder, digest, count = cache_folder() / "sources", hashlib.sha256(), 0
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, suffix=".partial") as scratch:
        with (draft := Path(scratch, "records")).open("wb") as file:
            for count, record in enumerate(_records(name, settings), 1):
                cause = f"record {count} of {name} is {record!r:.60}"
                with explained(cause, "yield strings, or dicts that JSON can hold", TypeError):
                    fields = {text_field: record} if isinstance(record, str) else {**record}
                    line = json.dumps(fields).encode() + b"\n"
                file.write(line)
                digest.update(line)
        if not count:
            raise InputError(f"{name} gave no records; yield strings or dicts from it")
        path = folder / f"{name.rpartition(':')[2]}-{digest.hexdigest()[:24]}.jsonl"
        if not path.exists():  # Replacing it would make its tokens look stale.
            draft.replace(path)
    return str(path)


def _records(name: str, settings: Mapping[str, Any]) -> Any:
    with users_code(name):
        yield from progress(load_plugin(name)(**settings), desc=name, delay=5, leave=False)
