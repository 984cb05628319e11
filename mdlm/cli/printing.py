"""Writes generations to the terminal or to a file as they finish."""

import hashlib
import itertools
import json
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import jax
from tqdm import tqdm

from mdlm.core.config import flatten
from mdlm.core.progress import escaped, progress, say
from mdlm.data.files import Record
from mdlm.inference.bulk import Results
from mdlm.inference.decoding import Decoder
from mdlm.inference.language_model import LanguageModel, precision_of
from mdlm.inference.prompts import Template
from mdlm.inference.results import Generation


def _shown(text: str) -> str:
    return escaped(text) if sys.stdout.isatty() else text  # A pipe or a file gets the exact text.


def stream(decoder: Decoder, template: Template) -> Generation:
    """Prints one generation as its text becomes final."""
    for part in decoder.stream(template):
        print(_shown(part) if isinstance(part, str) else "\n", end="", flush=True)
    assert isinstance(part, Generation)
    return part


def show(decoder: Decoder, templates: Collection[Template], batch_size: int | None) -> int:
    """Prints the generations, and returns their total number of forward passes."""
    if len(templates) == 1:
        return stream(decoder, *templates).passes
    passes = 0
    for batch in _with_progress(decoder, templates, batch_size, 0):
        tqdm.write("\n".join(_shown(result.text) for result in batch))
        sys.stdout.flush()
        passes += sum(result.passes for result in batch)
    return passes


def save(
    decoder: Decoder,
    templates: Collection[Template],
    batch_size: int | None,
    *,
    records: Collection[Record],
    model: LanguageModel,
    output: str,
) -> int:
    """Saves the generations, and returns their total passes, including those before a resume."""
    digest = hashlib.sha256()
    for record, template in zip(records, templates, strict=True):
        digest.update(json.dumps([record.fields, template], default=str).encode())
    path = Path(model.origin["path"])
    found = model.origin | ({"path": str(path.resolve())} if path.exists() else {})
    job = {
        "checkpoint": [found, flatten(model.config)],
        "precision": _narrowing(model),
        "prompts": digest.hexdigest(),
        "sampler": decoder.sampler.describe(),
        "controls": decoder.controls.to_json(),
        **{name: getattr(decoder, name) for name in ("stop", "seed")},
    }
    with Results(output, job, len(templates)) as results:
        if results.count:
            say(f"{output} has {results.count} of {len(templates)} already")
        waiting = itertools.islice(records, results.count, None)
        for batch in _with_progress(decoder, templates, batch_size, results.count):
            results.add(result.to_json(next(waiting).fields) for result in batch)
    return results.passes


def _narrowing(model: LanguageModel) -> str | None:
    """Returns any narrow precision that the model's config does not determine on its own."""
    about, chosen = precision_of(model), model.config.model.dtype == "auto"
    narrow = chosen and about["precision"] == "bfloat16" and jax.default_backend() == "cpu"
    return about["quantize"] or ("bfloat16" if narrow else None)


def _with_progress(
    decoder: Decoder, templates: Collection[Template], batch_size: int | None, first: int
) -> Iterator[list[Generation]]:
    with progress(initial=first, total=len(templates), unit="row", leave=False, delay=0.1) as bar:
        for batch in decoder.batches(templates, batch_size, first):
            yield batch.generations
            bar.update(len(batch.generations))
