"""The likelihood, or its bound, of held-out text, responses or grids."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mdlm.core.config import complete, flatten
from mdlm.core.errors import InputError
from mdlm.core.plugins import is_plugin
from mdlm.core.progress import progress
from mdlm.core.sizes import USUAL_BATCH
from mdlm.data.corpus import Corpus
from mdlm.data.rows import Rows
from mdlm.eval.held_out import held_out
from mdlm.eval.provenance import provenance
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.likelihood import Bound, bound_of, score_rows
from mdlm.objectives.choose import built_in_class
from mdlm.objectives.masked import Masked
from mdlm.objectives.uniform import Uniform
from mdlm.sampling.denoiser import abilities
from mdlm.tasks import fingerprint

_KINDS = {
    Masked: "upper bound on the negative log-likelihood of random-order decoding",
    Uniform: "upper bound on the negative log-likelihood of uniform-state diffusion",
    type(None): "exact negative log-likelihood of left-to-right decoding",
}
_PRETRAINED_LENGTH = 1024  # The default row length. A pretrained model's may be 100 times this.


class _Data(NamedTuple):
    rows: Rows
    text_bytes: int  # The size of the scored text.
    paired: bool
    about: dict[str, Any]


def measure_likelihood(
    model: LanguageModel,
    path: str | None,
    *,
    draws: int = 16,
    seed: int = 0,
    batch_size: int | None = None,
    reading: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Returns the report for `path` or the held-out data. `reading` overrides `data` fields."""
    data = _data(model, path, seed, reading or {})
    options: dict[str, Any] = {"draws": draws, "seed": seed}
    batch_size = min(batch_size or USUAL_BATCH, data.rows.size)

    def figures(bound: Bound) -> dict[str, Any]:
        totals, counts, bare = [], [], 0.0
        for start in progress(range(0, data.rows.size, batch_size), unit="batch", leave=False):
            numbers = np.arange(start, min(start + batch_size, data.rows.size))
            batch = data.rows.batch(numbers)
            answers = batch.answers(model.tokenizer.eos_id) if data.paired else batch.targets
            scored = score_rows(
                model.denoiser, bound, batch, numbers=numbers, batch_size=batch_size, **options
            )
            # Only a diffusion model generates the padding after EOS, so only a bound counts it.
            totals.append(scored.nats.sum(axis=2, where=batch.targets if bound else answers))
            bare += scored.nats.mean(axis=0).sum(where=answers)
            counts.append(answers.sum(axis=1))
        sizes = np.concatenate(counts)
        if not sizes.any():
            raise InputError(f"{data.about['name']} leaves no token to score; name other --data")
        bits, error = (x / math.log(2) for x in per_token(np.concatenate(totals, axis=1), sizes))
        tokens_per_byte = int(sizes.sum()) / data.text_bytes
        return {
            "tokens": int(sizes.sum()),
            "kind": _KINDS[type(bound)],
            "exact": bound is None,
            "bits_per_token": bits,
            "bits_per_token_standard_error": error,
            "bits_per_byte": bits * tokens_per_byte,
            "bits_per_byte_standard_error": error * tokens_per_byte,
            "perplexity_bound": 2**bits,
            **(
                {"bits_without_fill": bare / sizes.sum() / math.log(2)}
                if data.paired and bound
                else {}
            ),
        }

    bound = bound_of(model)
    both = bound is not None and "next_token" in abilities(model.denoiser)
    return {
        **provenance(model),
        **{"data": data.about, "rows": data.rows.size, "bytes": data.text_bytes},
        **{**options, "batch_size": batch_size},
        **figures(bound),
        **({"next_token": figures(None)} if both else {}),
    }


def per_token(
    nats: Float[np.ndarray, "draws N"], counts: Int[np.ndarray, " N"]
) -> tuple[float, float]:
    """Returns nats per token and the standard error over rows or, for one row, over its draws."""
    totals = nats.mean(axis=0)
    mean = totals.sum() / counts.sum()
    residuals = totals - mean * counts if len(counts) > 1 else nats[:, 0]
    if len(residuals) == 1:  # An exact likelihood of one row has no spread.
        return float(mean), 0.0
    return float(mean), float(residuals.std(ddof=1) / math.sqrt(len(residuals)) / counts.mean())


def _data(model: LanguageModel, path: str | None, seed: int, reading: dict[str, Any]) -> _Data:
    config, data = model.config, model.config.data
    about = {"name": data.kind, "split": "test", "length": data.length}
    if reading and not path:
        raise InputError(f"--{min(reading)} says how to read --data; name that, or leave it out")
    task = model.description.task
    if task.fills_blanks and path is not None:
        raise InputError("a model of puzzles is scored on generated test grids; leave out --data")
    if is_plugin(data.kind) and not path:
        raise InputError(
            "the model's task is code, which only training runs; name a file with --data"
        )
    if not (task.reads_files or path):
        rows, size, paired = task.evaluation_rows(500, seed)
        return _Data(rows, size, paired, about | {"sha256": fingerprint(rows.tokens)})
    if path:
        usual = data.length if data.path or data.source else min(data.length, _PRETRAINED_LENGTH)
        fields = {"length": usual, "prompt_length": 0, "encoding": "utf-8", "columns": ""} | reading
        if fields["length"] > data.length:
            raise InputError(f"the model's length is {data.length}; set --length to no more")
        config = complete(flatten(config) | {f"data.{name}": x for name, x in fields.items()})
    corpus = (
        Corpus.open(path, config, model.tokenizer, built_in_class(config).rewarded)
        if path
        else held_out(model, "name a file with --data")
    )
    about = {
        "name": corpus.name,
        "split": "all" if path else "held out",
        "length": config.data.length,
    }
    if not (size := corpus.text_bytes()):
        raise InputError(f"{corpus.name} leaves no token to score; name a file with --data")
    about |= {"sha256": corpus.about.sha256, "skipped": corpus.about.skipped}
    return _Data(corpus, size, corpus.paired, about)
