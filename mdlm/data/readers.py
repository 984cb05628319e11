"""Streams data from files, a glob, a Hugging Face data set or a TFDS data set."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mdlm.core.errors import InputError, explained
from mdlm.core.plugins import optional_module
from mdlm.data.files import NAMES, Fields, holds_records, normalize_keys, open_text, stream_fields

_CHUNK = 2**20  # Characters of a plain file that are tokenized at once.


def is_data_set(spec: str) -> bool:
    return spec.startswith(("hf:", "tfds:"))


def files_of(spec: str) -> list[Path]:
    """Returns the sorted files that `spec` names. It can be a file, a folder or a glob."""
    pattern = str(Path(glob.escape(spec), "**/*")) if Path(spec).is_dir() else spec
    if Path(spec).is_file() or not glob.has_magic(pattern):
        return [Path(spec)]
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207, since it may be absolute.
    if files := sorted(filter(Path.is_file, map(Path, found))):
        return files
    raise InputError(f"no file matches {spec}; check the path")


def local_files(spec: str) -> list[Path]:
    """Returns the local files that the data depends on, for detecting changes."""
    if not is_data_set(spec):
        return files_of(spec)
    name, options = _parsed(spec)
    if spec.startswith("tfds:"):
        return _tfds_versions(name, options)[1]
    return files_of(name) if Path(name).is_dir() else []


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
    """Yields a file's text in chunks, which are cut before a space so that no word is split."""
    with open_text(path, encoding) as file:
        rest = ""
        while more := file.read(_CHUNK):
            text = rest + more
            cut = len(text[: text.rfind(" ") + 1].rstrip()) if len(more) == _CHUNK else 0
            yield text[: cut or None]
            rest = text[cut or len(text) :]
        if rest:
            yield rest


def records(spec: str, encoding: str, *also: str) -> Iterator[Fields]:
    """Yields records, with the known field names and those in `also` converted to lower case."""
    names = *NAMES, *also
    if not is_data_set(spec):
        for path in files_of(spec):
            yield from stream_fields(path, encoding, names)
        return
    name, options = _parsed(spec)
    examples = _tfds(name, options) if spec.startswith("tfds:") else _hugging_face(name, options)
    for number, fields in enumerate(examples, 1):
        where = f"{spec}, example {number}"
        yield where, normalize_keys(where, dict(fields), names)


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
