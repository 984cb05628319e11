"""Rotary position embeddings (RoPE). H is the number of heads, and K the head width."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def frequencies(width: int, base: float, scaling: tuple[float, ...] = ()) -> tuple[float, ...]:
    """Returns the frequencies base^(-2j/K).

    Llama 3's `scaling` lowers those that complete few turns within the original context length.
    """
    turns = base ** (-np.arange(width // 2) / (width // 2))
    if scaling:
        factor, low, high, length = scaling
        kept = np.clip((turns * length / (2 * np.pi) - low) / (high - low), 0, 1)
        turns *= kept + (1 - kept) / factor
    return tuple(turns.tolist())


def rotate(
    x: Float[Array, "B L H K"], positions: Int[Array, "B L"], turns: Float[Array, " half"] | None
) -> Float[Array, "B L H K"]:
    """Applies RoPE, which rotates each pair (j, j + K/2) by the angle position * turns[j]."""
    if turns is None:
        return x
    angles = positions[:, :, None, None] * turns[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # XLA treats a sine as cheap and recomputes it at every use, but it stores a quotient.
    one = jnp.sqrt(cos * cos + sin * sin)
    cos, sin = (cos / one).astype(x.dtype), (sin / one).astype(x.dtype)
    v, w = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([v * cos - w * sin, v * sin + w * cos], axis=-1)
