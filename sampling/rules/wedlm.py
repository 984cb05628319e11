"""WeDLM's streaming parallel decoding (github.com/Tencent/WeDLM)."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..rule import Rule, best
from ..settings import setting


class Wedlm(Rule):
    """Fills the masks of a sliding window, whose filled start is cached by the same pass.

    The loop is in `streaming.py`.
    """

    loop: ClassVar = "streaming"
    unused: ClassVar = ("steps", "block_size", "cache")

    window: int = setting(16, low=2, high=256, static=True)
    max_entropy: float = setting(0.4, low=0)  # In nats, with the penalty added.
    distance_penalty: float = setting(0.02, low=0)  # For each position after the first mask.

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"reordering"})

    def chosen(self, entropy: Float[Array, " W"], masked: Bool[Array, " W"]) -> Bool[Array, " W"]:
        """Selects the masks whose penalised entropy is under the limit, and always the lowest."""
        cost = entropy + self.distance_penalty * (jnp.arange(len(masked)) - masked.argmax())
        return (masked & (cost < self.max_entropy)) | best(-cost, masked)
