"""The arguments that all attention kernels share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from mdlm.model.patterns import Visibility


class Part(NamedTuple):
    """Keys and values to attend to: those of the call itself, or those of a cache."""

    keys: Float[Array, "B G S K"]
    values: Float[Array, "B G S K"]
    visibility: Visibility


# The queries are already scaled.
Kernel = Callable[[Float[Array, "B L H K"], Sequence[Part]], Float[Array, "B L H K"]]

ALIGNMENT = 128  # Splash needs lengths that are multiples of this, and cuDNN needs even ones.


def pad_to_multiple(x: Shaped[Array, "..."], multiple: int, axis: int) -> Shaped[Array, "..."]:
    """Appends zeros along `axis`."""
    return jnp.pad(x, [(0, -size % multiple * (each == axis)) for each, size in enumerate(x.shape)])


def aligned(kernel: Kernel) -> Kernel:
    """Wraps `kernel` so that its queries and keys are padded to multiples of `ALIGNMENT` slots."""

    def attend(q: Float[Array, "B L H K"], parts: Sequence[Part]) -> Float[Array, "B L H K"]:
        def pad(part: Part) -> Part:
            keys, values = (pad_to_multiple(x, ALIGNMENT, 2) for x in part[:2])
            visibility = jax.tree.map(lambda x: pad_to_multiple(x, ALIGNMENT, 1), part.visibility)
            return Part(keys, values, visibility)

        return kernel(pad_to_multiple(q, ALIGNMENT, 1), list(map(pad, parts)))[:, : q.shape[1]]

    return attend
