"""All that the sampling loop knows of a model.

Axis letters, here and everywhere: B rows, L slots of a row, W slots of its window (the last W,
which hold everything editable), V tokens, D model width.
"""

from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Shadows(NamedTuple):
    """Extra masks that share the positions of real slots, and that no real slot attends to."""

    slots: Bool[Array, "B L"]
    see: Bool[Array, "B L"]  # What they attend to, apart from each one's real twin.


class Query(NamedTuple):
    """The input of one model call. A model gets optional fields only if it has their ability."""

    tokens: Int[Array, "B L"]
    positions: Int[Array, "B L"]
    present: Bool[Array, "B L"]  # What real slots attend to: no padding, and no shadow.
    embeddings: Float[Array, "B L D"] | None = None  # In place of those of the tokens.
    shadows: Shadows | None = None
    memory: Float[Array, "B L D"] | None = None  # From `remember`. Zeros are an empty one.

    @classmethod
    def of(cls, tokens: Int[Array, "B L"], present: Bool[Array, "B L"]) -> "Query":
        """Numbers the positions from each row's first real token, in training and sampling."""
        return cls(tokens, jnp.maximum(jnp.cumsum(present, axis=-1) - 1, 0), present)

    def attention_mask(self) -> Bool[Array, "B #L L"]:
        """Whether a slot (axis 1) attends to another (axis 2)."""
        if self.shadows is None:
            return self.present[:, None]
        twin = (self.positions[:, :, None] == self.positions[:, None]) & self.present[:, None]
        by_shadow = self.shadows.see[:, None] & ~twin
        return jnp.where(self.shadows.slots[..., None], by_shadow, self.present[:, None])


@runtime_checkable
class Denoiser(Protocol):
    """A pytree that predicts clean tokens. Its leaves are traced, so new weights do not compile.

    It may also have `abilities`, a set of these:

    - "embeddings": it has a `table` [V, D] of input embeddings, and reads `query.embeddings`.
    - "shadows": it attends by `query.attention_mask()`.
    - "history": it has a `table`, reads `query.memory`, and `remember(memory, tokens)` gives the
      memory for the next step.
    - "reflect": it was trained to predict the mask at a wrong token.
    """

    @property
    def mask_id(self) -> int: ...

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        """Raw logits of the last `last` slots, the mask class included. Slot i describes slot i."""


def abilities(denoiser: Denoiser) -> frozenset[str]:
    return frozenset(getattr(denoiser, "abilities", ()))
