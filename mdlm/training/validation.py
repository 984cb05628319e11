"""What is measured on held-out data while a model trains."""

import math

from mdlm.data import sudoku
from mdlm.data.sources import Batch, Source
from mdlm.decoding import Generation
from mdlm.generation import LanguageModel
from mdlm.likelihood import row_bounds

_DRAWS = 4


def held_out_bits(model: LanguageModel, source: Source) -> dict[str, float]:
    """The bound, under the same masks every time. Empty if nothing is held out."""
    config = model.config
    rows = Batch.of(source.validation, config.data.prompt_length)
    if not rows.targets.any():
        return {}
    nats = row_bounds(model.denoiser, rows, _DRAWS, config.train.batch_size, config.seed)
    bits = nats.mean(axis=0).sum() / rows.targets.sum() / math.log(2)
    return {"validation_bits_per_token": float(bits)}


def samples(model: LanguageModel) -> list[Generation]:
    config = model.config
    count, length = config.train.samples, config.data.length
    if not count:
        return []
    if config.data.kind == "sudoku":
        blanks = sudoku.usual_blanks(length)
        return model.generate(sudoku.random_puzzles(count, length, blanks, "validation", 0))
    return model.generate([""] * count, max_tokens=min(length, 128))
