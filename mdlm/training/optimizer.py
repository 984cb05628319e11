"""AdamW and Muon, with clipping and a warm-up, hold and cool-down schedule."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int
from ml_collections import ConfigDict


def rate_factor(config: ConfigDict, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
    """Returns the fraction of the peak learning rate to use after `step` completed steps."""
    steps, optimizer = config.train.steps, config.optimizer
    rising = (step + 1) / max(optimizer.warmup_steps, 1)
    falling = (steps - step) / max(optimizer.cooldown * steps, 1)
    return jnp.clip(jnp.minimum(rising, falling), 0, 1)


def _matrices(params: Mapping[str, Any]) -> dict[str, bool]:
    return {name: name.endswith(".kernel") for name in params}


def make_optimizer(config: ConfigDict) -> optax.GradientTransformation:
    settings = config.optimizer

    def schedule(peak: float) -> optax.Schedule:
        return lambda updates: peak * rate_factor(config, updates // config.rollout.updates)

    if settings.name == "adamw":
        update = optax.adamw(
            schedule(settings.learning_rate),
            b2=settings.beta2,
            weight_decay=settings.weight_decay,
            mask=_matrices,
        )
    else:
        matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
        update = optax.contrib.muon(
            schedule(settings.learning_rate),
            weight_decay=settings.weight_decay,
            adam_b2=settings.beta2,
            consistent_rms=0.2,  # Matches AdamW's update size, so both use one learning rate.
            muon_weight_dimension_numbers=lambda params: {
                name: matrix if is_matrix else None for name, is_matrix in _matrices(params).items()
            },
        )
    return optax.chain(optax.clip_by_global_norm(settings.clip_norm or jnp.inf), update)
