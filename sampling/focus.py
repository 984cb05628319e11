"""Selects the focus: the slots that get logits and rule state, either all or a few blocks'."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from .rule import Row

_BY_SLOT = (
    *("tokens", "positions", "places", "editable", "block"),
    *("masked", "written", "changes", "changed"),
)


class Focus(NamedTuple):
    """The indices of S slots in a row's window. Index W is no slot, and None selects all."""

    slots: Int[Array, " S"] | None = None

    @classmethod
    def on_blocks(
        cls,
        editable: Bool[Array, " W"],
        block: Int[Array, ""],
        block_size: Int[Array, ""],
        size: int,
        count: int,
    ) -> "Focus":
        """Selects `count` blocks, starting at `block`, with `size` slots for each.

        Block b is stored in part b mod `count`, so a position keeps its slot as the blocks advance.
        """
        blocks = block + (jnp.arange(count) - block) % count
        offsets = jnp.arange(min(size, editable.size))[None]
        ranks = jnp.where(
            offsets < block_size, blocks[:, None] * block_size + offsets, editable.size
        )
        counts = jnp.cumsum(editable)
        return cls(jnp.searchsorted(counts, ranks.ravel(), side="right", method="compare_all"))

    def take(self, window: Shaped[Array, "W *rest"]) -> Shaped[Array, "S *rest"]:
        return (
            window if self.slots is None else window.at[self.slots].get(mode="fill", fill_value=0)
        )

    def put(
        self, values: Shaped[Array, "S *rest"], window: Shaped[Array, "W *rest"]
    ) -> Shaped[Array, "W *rest"]:
        return values if self.slots is None else window.at[self.slots].set(values, mode="drop")

    def spread(self, values: Shaped[Array, "S *rest"], width: int, fill: Any = 0) -> Array:
        """Scatters `values` into a window of `width` slots, with `fill` outside the focus."""
        return self.put(values, jnp.full((width, *values.shape[1:]), fill, values.dtype))

    def narrowed(self, row: Row) -> Row:
        """Returns the row restricted to the focus. Finished blocks are added to its `givens`."""
        if self.slots is None:
            return row
        finished = jnp.where(row.written & ~row.block, row.tokens, -1)
        givens = row.givens.at[-row.tokens.size :].max(finished)
        fields: dict[str, Any] = {name: self.take(getattr(row, name)) for name in _BY_SLOT}
        return row._replace(givens=givens, **fields)
