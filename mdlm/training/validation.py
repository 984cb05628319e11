"""What is measured on held-out data while a model trains."""

import math

from mdlm.data import sudoku
from mdlm.data.sources import Source
from mdlm.decoding import Generation
from mdlm.generation import LanguageModel
from mdlm.likelihood import bound_of, row_nats

_DRAWS = 4


def held_out_bits(model: LanguageModel, source: Source) -> dict[str, float]:
    """The bound, under the same noise every time. Empty if nothing is held out."""
    config, rows = model.config, source.validation
    parts = {"token": rows.targets}
    if source.prompts:
        parts["answer_token"] = rows.answers(model.tokenizer.eos_id)
    bits = {}
    for name, scored in parts.items():
        if scored.any():
            options = {"draws": _DRAWS, "batch_size": config.train.batch_size, "seed": config.seed}
            nats = row_nats(model.denoiser, bound_of(model), rows, scored=scored, **options)
            mean = nats.mean(axis=0).sum() / scored.sum()
            bits[f"validation_bits_per_{name}"] = float(mean / math.log(2))
    return bits


def samples(model: LanguageModel, source: Source) -> list[Generation]:
    config = model.config
    count, length = config.train.samples, config.data.length
    if not count:
        return []
    if config.data.kind == "sudoku":
        blanks = sudoku.usual_blanks(length)
        return model.generate(sudoku.random_puzzles(count, length, blanks, "validation", 0))
    if source.prompts:
        return model.generate(source.prompts[:count])
    return model.generate([""] * count, max_tokens=min(length, 128))
