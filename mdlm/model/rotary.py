"""Rotary positions. H heads, K head width."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def frequencies(width: int, base: float, scaling: tuple[float, ...] = ()) -> Float[Array, " half"]:
    """base^(-2j/K). Llama 3's `scaling` slows those that turn seldom within its first length."""
    turns = base ** (-np.arange(width // 2) / (width // 2))
    if scaling:
        factor, low, high, length = scaling
        kept = np.clip((turns * length / (2 * np.pi) - low) / (high - low), 0, 1)
        turns *= kept + (1 - kept) / factor
    return jnp.asarray(turns, jnp.float32)


def rotate(
    x: Float[Array, "B L H K"], positions: Int[Array, "B L"], turns: Float[Array, " half"]
) -> Float[Array, "B L H K"]:
    """RoPE: turns each pair (j, j + K/2) by position * turns[j]."""
    angles = positions[:, :, None, None] * turns[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # XLA counts a sine as cheap, and makes it again at every use. It keeps a quotient.
    one = jnp.sqrt(cos * cos + sin * sin)
    cos, sin = (cos / one).astype(x.dtype), (sin / one).astype(x.dtype)
    v, w = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([v * cos - w * sin, v * sin + w * cos], axis=-1)
