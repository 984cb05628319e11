"""Streams data from files, a glob, a Hugging Face data set or a TFDS data set."""

import collections
import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mdlm.core.errors import InputError, explained
from mdlm.core.plugins import optional_module
from mdlm.core.progress import say_once
from mdlm.data.files import (
    NAMES,
    Fields,
    Reading,
    TextFile,
    holds_records,
    named,
    saved_split,
    stream_fields,
)
from mdlm.data.subwords import TOKEN_BOUNDARY

_CHUNK = 2**20  # Characters of a plain file that are read at once.
# Operating systems and editors leave these in a folder. Hidden files are skipped too.
_LEFT_BEHIND = re.compile(r"(eh)?thumbs\.db|desktop\.ini|icon\r|~\$.*|.*~", re.IGNORECASE)


def is_data_set(spec: str) -> bool:
    return spec.startswith(("hf:", "tfds:"))


def files_of(spec: str) -> list[Path]:
    """Returns the sorted files that `spec` names. It can be a file, a folder or a glob."""
    if saved := _saved_folder(spec):
        return [saved]
    pattern = str(Path(glob.escape(spec), "**/*")) if Path(spec).is_dir() else spec
    if Path(spec).is_file() or not glob.has_magic(pattern):
        return [Path(spec)]
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207, since it may be absolute.
    if files := sorted(
        x for x in map(Path, found) if x.is_file() and not _LEFT_BEHIND.fullmatch(x.name)
    ):
        return files
    raise InputError(f"no file matches {spec}; check the path")


def _saved_folder(name: str, split: str = "") -> Path | None:
    """Returns the folder of a split, if `name` is a data set that `save_to_disk` wrote."""
    if not Path(name, "dataset_dict.json").is_file():
        return Path(name) if saved_split(name) else None
    if not saved_split(folder := Path(name, split or "train")):
        splits = sorted(path.name for path in Path(name).iterdir() if saved_split(path))
        raise InputError(f"{name} has no split {folder.name!r}; name the folder of one of {splits}")
    if not split:
        say_once(f"Reading {folder}. For another split, name its folder.")
    return folder


def local_files(spec: str) -> list[Path]:
    """Returns the local files that the data depends on, for detecting changes."""
    name, options = _parsed(spec) if is_data_set(spec) else (spec, {})
    if spec.startswith("tfds:"):
        return _tfds_versions(name, options)[1]
    if saved := _saved_folder(name, options.get("split", "")):
        return sorted(saved.iterdir())
    return files_of(name) if Path(name).is_dir() or not is_data_set(spec) else []


def is_plain(spec: str) -> bool:
    """Returns whether `spec` names plain text files rather than records."""
    if is_data_set(spec):
        return False
    files = files_of(spec)
    if len(kinds := {holds_records(path): path for path in files}) > 1:
        raise InputError(
            f"{spec} has both text ({kinds[False].name}) and records ({kinds[True].name}); "
            "name one kind, as in 'FOLDER/*.txt'"
        )
    return not holds_records(files[0])


def chunks(path: Path, encoding: str) -> Iterator[str]:
    """Yields a file's text in chunks, which end between two tokens if the text allows it."""
    with TextFile(path, encoding) as file:
        rest = ""
        while more := file.read(_CHUNK):
            text = rest + more
            found = TOKEN_BOUNDARY.finditer(text, len(text) - _CHUNK // 16)
            last = collections.deque(found, maxlen=1) if len(more) == _CHUNK else None
            cut = last[0].start() if last else len(text)
            yield text[:cut]
            rest = text[cut:]
        if rest:
            yield rest


def records(spec: str, reading: Reading, *also: str) -> Iterator[Fields]:
    """Yields records, with the known field names and those in `also` converted to lower case."""
    names = *NAMES, *also
    if not is_data_set(spec):
        for path in files_of(spec):
            yield from stream_fields(path, reading, names)
        return
    name, options = _parsed(spec)
    if spec.startswith("hf:") and (saved := _saved_folder(name, options["split"])):
        yield from stream_fields(saved, reading, names)
        return
    examples = _tfds(name, options) if spec.startswith("tfds:") else _hugging_face(name, options)
    rows = ((f"{spec}, example {i}", dict(fields)) for i, fields in enumerate(examples, 1))
    yield from named(rows, reading, names)


def _parsed(spec: str) -> tuple[str, dict[str, str]]:
    name, *settings = spec.partition(":")[2].split(",")
    if not all("=" in setting for setting in settings):
        raise InputError(
            f"cannot read {spec}; write options as in {spec.partition(',')[0]},split=test"
        )
    return name, {"split": "train"} | dict(setting.split("=", 1) for setting in settings)


def _hugging_face(name: str, options: dict[str, str]) -> Any:
    datasets = optional_module("datasets", extra="data")
    fix = "check its name, config and split and the network, or name a local copy of its files"
    with explained(f"cannot load the data set hf:{name}", fix):
        return datasets.load_dataset(name, options.pop("config", None), **options)


def _tfds_versions(name: str, options: dict[str, str]) -> tuple[str, list[Path]]:
    """Returns the TFDS root folder, and this data set's version folders from oldest to newest."""
    tfds = optional_module("tensorflow_datasets", extra="data")
    root = options.get("data_dir") or tfds.core.constants.DATA_DIR
    stem, _, version = name.partition(":")
    found = Path(root).expanduser().joinpath(stem).glob(f"{version or '[0-9]*'}/dataset_info.json")
    versions = [path.parent for path in found if tfds.core.Version.is_valid(path.parent.name)]
    return root, sorted(versions, key=lambda path: tfds.core.Version(path.name))


def _tfds(name: str, options: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Reads a TFDS data set from its folder. Loading it by name would contact a public bucket."""
    tfds = optional_module("tensorflow_datasets", extra="data")
    root, versions = _tfds_versions(name, options)
    prepare = (
        f"run `tfds build {name} --file_format=array_record --data_dir={root}` where TensorFlow is "
        "installed, or see docs/data.md for ways without it"
    )
    if not versions:
        raise InputError(f"the data set tfds:{name} is not prepared in {root}; {prepare}")
    with explained(f"cannot open tfds:{name}", f"check the split, or {prepare}"):
        source = tfds.builder_from_directory(versions[-1]).as_data_source(split=options["split"])
    import grain

    for fields in grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(0, 0)):
        yield {key: x.decode() if isinstance(x, bytes) else x for key, x in fields.items()}
