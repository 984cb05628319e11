"""Overrides for the `text` recipe when `init` is a pretrained model.

The recipe's own learning rate is high enough to destroy pretrained weights.
"""

from typing import Any

from ml_collections import ConfigDict


def settings(config: ConfigDict) -> dict[str, Any]:
    adapters = config.model.lora_rank > 0
    sampler: dict[str, Any] = (
        {"sampler.temperature": 0.0} if config.objective.name in ("masked", "ar") else {}
    )
    sampler |= {"sampler.name": "confidence"} if config.objective.name == "masked" else {}
    return sampler | {
        "model.unroll": False,
        "model.remat": True,
        "optimizer.name": "adamw",
        "optimizer.learning_rate": 1e-3 if adapters else 5e-5,
        "optimizer.warmup_steps": 20,
        "train.log_every": 10,
        "train.validation_rows": 32,
        "train.samples": 0,
    }
