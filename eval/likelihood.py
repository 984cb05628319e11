"""The likelihood, or its bound, of held-out text, responses or grids."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from mdlm.data import sudoku
from mdlm.data.files import Record, holds_records, read_text
from mdlm.data.pairs import pair_examples, read_pairs
from mdlm.data.rows import Batch, cut_into_rows
from mdlm.data.sources import encode_file, fingerprint, problem_pairs, split_off
from mdlm.errors import InputError
from mdlm.eval.provenance import provenance
from mdlm.generation import LanguageModel
from mdlm.likelihood import Bound, bound_of, row_nats
from mdlm.objectives.masked import Masked
from mdlm.objectives.uniform import Uniform
from mdlm.sampling.denoiser import abilities

_KINDS = {
    Masked: "upper bound on the negative log-likelihood of random-order decoding",
    Uniform: "upper bound on the negative log-likelihood of uniform-state diffusion",
    type(None): "exact negative log-likelihood of left-to-right decoding",
}


def measure_likelihood(
    model: LanguageModel, path: str | None, *, draws: int = 16, seed: int = 0, batch_size: int = 32
) -> dict[str, Any]:
    """The report for a file. Without one, for the data that training held out."""
    rows, size, about = _rows(model, path, seed)
    answers = rows.answers(model.tokenizer.eos_id)
    counts = answers.sum(axis=1)
    tokens_per_byte = int(counts.sum()) / size
    options = {"draws": draws, "seed": seed, "batch_size": batch_size}

    def figures(bound: Bound) -> dict[str, Any]:
        scored = rows.targets if bound else answers  # Only diffusion writes the fill.
        nats = row_nats(model.denoiser, bound, rows, scored=scored, progress=True, **options)
        bits, error = (value / math.log(2) for value in per_token(nats, counts))
        return {
            "kind": _KINDS[type(bound)],
            "exact": bound is None,
            "bits_per_token": bits,
            "bits_per_token_standard_error": error,
            "bits_per_byte": bits * tokens_per_byte,
            "bits_per_byte_standard_error": error * tokens_per_byte,
            "perplexity_bound": 2**bits,
        }

    bound = bound_of(model)
    both = bound is not None and "next_token" in abilities(model.denoiser)
    return {
        **provenance(model),
        "data": about,
        **{"rows": len(counts), "tokens": int(counts.sum()), "bytes": size},
        **options,
        **figures(bound),
        **({"next_token": figures(None)} if both else {}),
    }


def per_token(
    nats: Float[np.ndarray, "draws N"], counts: Int[np.ndarray, " N"]
) -> tuple[float, float]:
    """Nats a token, and their standard error over the rows or, for one row, over its draws."""
    totals = nats.mean(axis=0)
    mean = totals.sum() / counts.sum()
    residuals = totals - mean * counts if len(counts) > 1 else nats[:, 0]
    if len(residuals) == 1:  # One row's exact value.
        return float(mean), 0.0
    return float(mean), float(residuals.std(ddof=1) / math.sqrt(len(residuals)) / counts.mean())


def held_out(model: LanguageModel, fix: str) -> str | list[Record]:
    """The text or the pairs that training left out."""
    data = model.config.data
    if not (data.held_out and Path(data.path).is_file()):
        cause = f"its text {data.path} is not here" if data.held_out else "it held nothing out"
        raise InputError(f"the run has no held-out text, as {cause}; {fix}")
    if fingerprint(read_text(data.path)) != model.origin["data_sha256"]:
        raise InputError(f"{data.path} has changed since training; {fix}")
    content: Any = _read(data.path, responses=model.config.objective.name != "grpo")
    return split_off(content, data.held_out)[1]


def _read(path: str, responses: bool = True) -> str | list[Record]:
    return read_pairs(path, responses=responses) if holds_records(path) else read_text(path)


def _rows(model: LanguageModel, path: str | None, seed: int) -> tuple[Batch, int, dict[str, Any]]:
    """The rows, the size in bytes of their targets, and a description."""
    data, tokenizer = model.config.data, model.tokenizer
    about = {"name": path, "split": "all"} if path else {"name": data.kind, "split": "test"}
    if data.kind == "sudoku":
        if path is not None:
            raise InputError("a Sudoku model is scored on generated test grids; leave out --data")
        grids = sudoku.random_grids(500, data.length, "test", seed)
        return Batch.of(grids), grids.size, about | {"sha256": fingerprint(grids)}
    if path or data.kind == "arithmetic":
        content = _read(path) if path else problem_pairs(model.config, 500, "test", seed)
    else:
        about = {"name": data.path, "split": "held out"}
        content = held_out(model, "name a file with --data")
    if isinstance(content, str):
        text, ids = content, encode_file(tokenizer, content, about["name"])
        rows, digest = Batch.of(cut_into_rows(ids, data.length)), fingerprint(content)
    else:
        text = "".join(pair.fields.get("response", "") for pair in content)
        rows = pair_examples(content, tokenizer, data.length, model.config.model.block_size).batch()
        digest = fingerprint(rows.tokens)
    if not text or not rows.targets.any():
        raise InputError(f"{about['name']} leaves no token to score; name a file with --data")
    return rows, len(text.encode()), about | {"sha256": digest}
