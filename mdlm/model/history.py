"""The history embedding of reflective masking, in the paper's form (arXiv 2606.16700).

With E the embedding table, a_0 = E[x_0] and a_t = E[x_t] + decay * Rot(-1) a_(t-1). The model is
fed RMSNorm(a_t). The second term is called the memory, and is carried between steps.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mdlm.model.rotary import frequencies, rotate


def aged(history: Float[Array, "B L D"], decay: float, rotates: bool) -> Float[Array, "B L D"]:
    """Returns the history one step older. The rotation encodes age, and not position."""
    if rotates:
        turns = jnp.asarray(frequencies(history.shape[-1], 10_000.0), jnp.float32)
        history = rotate(history[:, :, None], jnp.full(history.shape[:2], -1), turns)[:, :, 0]
    return decay * history
