"""What is measured on held-out data while a model trains."""

import math
import statistics
from collections.abc import Sequence

from mdlm.data.files import holds_records
from mdlm.data.sources import Source
from mdlm.decoding import Generation
from mdlm.generation import LanguageModel
from mdlm.likelihood import bound_of, row_nats
from mdlm.rounds import Rounds
from mdlm.scorers import Scorer, character_entropy, checked_score

_DRAWS = 4


def validate(
    model: LanguageModel, source: Source, scorer: Scorer | None
) -> tuple[dict[str, float], list[Generation]]:
    """Metrics, and samples to log. Generations are measured if a scorer or a round asks for it."""
    settings = model.config.train
    measured = scorer is not None or Rounds.of(model.config) is not None
    written = generations(model, source, settings.validation_rows if measured else settings.samples)
    values = held_out_bits(model, source) | (quality(written, source, scorer) if measured else {})
    return values, written[: settings.samples]


def held_out_bits(model: LanguageModel, source: Source) -> dict[str, float]:
    """The bound, under the same noise every time. Empty if nothing is held out."""
    config, rows = model.config, source.validation
    parts = {"token": rows.targets}
    if source.paired:
        parts["answer_token"] = rows.answers(model.tokenizer.eos_id)
    bits = {}
    for name, scored in parts.items():
        if scored.any():
            options = {"draws": _DRAWS, "batch_size": config.train.batch_size, "seed": config.seed}
            nats = row_nats(model.denoiser, bound_of(model), rows, scored=scored, **options)
            mean = nats.mean(axis=0).sum() / scored.sum()
            bits[f"validation_bits_per_{name}"] = float(mean / math.log(2))
    return bits


def generations(model: LanguageModel, source: Source, count: int) -> list[Generation]:
    """By the model's own sampler, of the first `count` held-out prompts."""
    prompts = [record.prompt for record in source.held_out[:count]]
    if not source.held_out and model.config.data.kind == "text":
        prompts = [""] * count
    data, limit = model.config.data, None
    if data.kind == "text" and not holds_records(data.path):  # Plain text has no EOS.
        limit = data.length - max((len(model.tokenizer.encode(p)) for p in prompts), default=0)
    return model.generate(prompts, max_tokens=limit and max(limit, 1)) if prompts else []


def quality(
    samples: Sequence[Generation], source: Source, scorer: Scorer | None
) -> dict[str, float]:
    columns: dict[str, list[float]] = {
        "passes": [sample.passes for sample in samples],
        "entropy": [character_entropy(sample.text) for sample in samples],
        "score": [
            checked_score(scorer, record, sample.text) or 0.0
            for record, sample in zip(source.held_out, samples, strict=False)
            if scorer
        ],
    }
    return {f"validation_{name}": statistics.fmean(x) for name, x in columns.items() if x}
