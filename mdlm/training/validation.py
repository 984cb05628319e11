"""Validation on held-out data during training."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from mdlm.data.files import Record
from mdlm.inference.generation import make_decoder, make_sampler
from mdlm.inference.judge import entropy
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.likelihood import bound_of, score_rows
from mdlm.inference.results import Generation
from mdlm.inference.scorers import check_answers, checked_score, make_scorer
from mdlm.inference.templates import make_templates
from mdlm.sampling.denoiser import abilities
from mdlm.tasks import Scorer, Source, task_of

_DRAWS = 4


def validate(
    model: LanguageModel, source: Source, scorer: Scorer | None, in_rounds: bool = False
) -> tuple[dict[str, float], list[Generation]]:
    """Returns metrics and samples to log. A scorer or distillation rounds add sample metrics."""
    settings = model.config.train
    drafts = "drafter" in abilities(model.denoiser)
    measured = scorer is not None or in_rounds or drafts
    written = generations(model, source, settings.validation_rows if measured else settings.samples)
    values = tokens_per_pass(written) if drafts else held_out_bits(model, source)
    values |= quality(written, source, scorer) if measured else {}
    return values, written[: settings.samples]


def tokens_per_pass(samples: Sequence[Generation]) -> dict[str, float]:
    """Returns a drafter's metric. The likelihood would be that of its target, which is frozen."""
    tokens, passes = sum(x.tokens for x in samples), sum(x.passes for x in samples)
    return {"validation_tokens_per_pass": tokens / passes}


def held_out_bits(model: LanguageModel, source: Source) -> dict[str, float]:
    """Returns the bits per token under fixed noise, or an empty dict if nothing is held out."""
    config, rows = model.config, source.validation
    if not rows.targets.any():
        return {}
    parts = {"token": rows.targets}
    if source.paired:
        parts["answer_token"] = rows.answers(model.tokenizer.eos_id)
    size = config.train.batch_size // config.train.accumulation
    options: dict[str, Any] = {"draws": _DRAWS, "batch_size": size, "seed": config.seed}
    nats = score_rows(model.denoiser, bound_of(model), rows, **options).nats.mean(axis=0)
    return {
        f"validation_bits_per_{name}": float(nats[scored].mean() / math.log(2))
        for name, scored in parts.items()
    }


def generations(model: LanguageModel, source: Source, count: int) -> list[Generation]:
    """Generates from the first `count` held-out prompts with the model's own sampler."""
    records = source.held_out[:count] or [Record("", {}, "an empty prompt")] * count
    templates = make_templates(model.description, records, within_length=True)
    decoder = make_decoder(model, make_sampler(model, model.config.sampler.name, {}), (), seed=0)
    return decoder.generations(templates, 32) if templates else []


def task_scorer(config: ConfigDict, source: Source) -> Scorer | None:
    """Returns the scorer for validation samples, which is also GRPO's reward."""
    if config.task.scorer == "exact":
        check_answers(map(source.example, range(source.train.size)))
        check_answers(source.held_out)
    return make_scorer(config.task.scorer, config.task.judge, task_of(config).scorers)


def quality(
    samples: Sequence[Generation], source: Source, scorer: Scorer | None
) -> dict[str, float]:
    columns: dict[str, list[float]] = {
        "passes": [sample.passes for sample in samples],
        "entropy": [entropy(sample.text) for sample in samples],
        "score": [
            checked_score(scorer, record, sample.text) or 0.0
            for record, sample in zip(source.held_out, samples, strict=False)
            if scorer
        ],
    }
    return {f"validation_{name}": statistics.fmean(x) for name, x in columns.items() if x}
