"""Overrides for the `text` recipe when `init` is a pretrained model.

The recipe's own learning rate is high enough to destroy pretrained weights.
"""

from typing import Any

from ml_collections import ConfigDict


def settings(config: ConfigDict, new_noise: str | None) -> dict[str, Any]:
    """`new_noise` is what the objective trains on, or None if it only post-trains the model."""
    adapters, own_sampler = config.model.lora_rank > 0, config.model.reordering
    sampler: dict[str, Any] = {"sampler.temperature": 0.0} if new_noise in ("mask", "none") else {}
    sampler |= {"sampler.name": "confidence"} if new_noise == "mask" and not own_sampler else {}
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
