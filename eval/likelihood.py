"""The likelihood bound of held-out text or grids."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from mdlm.data import sudoku
from mdlm.data.files import read_text
from mdlm.data.sources import Batch, cut_into_rows, encode_file, fingerprint, split_text
from mdlm.errors import InputError
from mdlm.eval.provenance import provenance
from mdlm.generation import LanguageModel
from mdlm.likelihood import row_bounds


def measure_likelihood(
    model: LanguageModel, path: str | None, *, draws: int = 16, seed: int = 0, batch_size: int = 32
) -> dict[str, Any]:
    """The report for a text file. Without one, for the data that training held out."""
    tokens, size, about = _rows(model, path, seed)
    rows = Batch.of(tokens)
    nats = row_bounds(model.denoiser, rows, draws, batch_size, seed, progress=True)
    counts = rows.targets.sum(axis=1)
    bits, error = (value / math.log(2) for value in per_token(nats, counts))
    tokens_per_byte = int(counts.sum()) / size
    return {
        **provenance(model),
        "kind": "upper bound on the negative log-likelihood of random-order decoding",
        "data": about,
        **{"rows": len(tokens), "tokens": int(counts.sum()), "bytes": size},
        **{"draws": draws, "seed": seed, "batch_size": batch_size},
        "bits_per_token": bits,
        "bits_per_token_standard_error": error,
        "bits_per_byte": bits * tokens_per_byte,
        "bits_per_byte_standard_error": error * tokens_per_byte,
        "perplexity_bound": 2**bits,
    }


def per_token(
    nats: Float[np.ndarray, "draws N"], counts: Int[np.ndarray, " N"]
) -> tuple[float, float]:
    """Nats a token, and their standard error over the rows or, for one row, over its draws."""
    totals = nats.mean(axis=0)
    mean = totals.sum() / counts.sum()
    residuals = totals - mean * counts if len(counts) > 1 else nats[:, 0]
    return float(mean), float(residuals.std(ddof=1) / math.sqrt(len(residuals)) / counts.mean())


def held_out_text(model: LanguageModel, fix: str) -> str:
    data = model.config.data
    if not (data.held_out and Path(data.path).is_file()):
        cause = f"its text {data.path} is not here" if data.held_out else "it held nothing out"
        raise InputError(f"the run has no held-out text, as {cause}; {fix}")
    text = read_text(data.path)
    if fingerprint(text) != model.origin["data_sha256"]:
        raise InputError(f"{data.path} has changed since training; {fix}")
    return split_text(text, data.held_out)[1]


def _rows(
    model: LanguageModel, path: str | None, seed: int
) -> tuple[Int[np.ndarray, "N L"], int, dict[str, Any]]:
    """Rows of tokens, their size in bytes, and a description."""
    data = model.config.data
    if data.kind == "sudoku":
        if path is not None:
            raise InputError("a Sudoku model is scored on generated test grids; leave out --data")
        grids = sudoku.random_grids(500, data.length, "test", seed)
        return grids, grids.size, {"name": "sudoku", "split": "test", "sha256": fingerprint(grids)}
    about = {"name": path or data.path, "split": "all" if path else "held out"}
    text = read_text(path) if path else held_out_text(model, "name a file with --data")
    ids = encode_file(model.tokenizer, text, about["name"])
    if not len(ids):
        raise InputError(f"{about['name']} leaves no token to score; name a file with --data")
    return (
        cut_into_rows(ids, data.length),
        len(text.encode()),
        about | {"sha256": fingerprint(text)},
    )
