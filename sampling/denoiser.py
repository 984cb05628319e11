"""All that the sampling loop knows of a model.

Axis letters, here and everywhere: B rows, L slots of a row, W slots of its window (the last W,
which hold everything editable), V tokens, D model width.
"""

from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Query(NamedTuple):
    """The input of one model call."""

    tokens: Int[Array, "B L"]
    positions: Int[Array, "B L"]
    present: Bool[Array, "B L"]  # False at padding, which no slot may attend to.

    @classmethod
    def of(cls, tokens: Int[Array, "B L"], present: Bool[Array, "B L"]) -> "Query":
        """Numbers the positions from each row's first real token, in training and sampling."""
        return cls(tokens, jnp.maximum(jnp.cumsum(present, axis=-1) - 1, 0), present)


@runtime_checkable
class Denoiser(Protocol):
    """A pytree that predicts clean tokens. Its leaves are traced, so new weights do not compile."""

    @property
    def mask_id(self) -> int: ...

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        """Raw logits of the last `last` slots, the mask class included. Slot i describes slot i."""
