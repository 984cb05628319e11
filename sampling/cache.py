"""The key/value cache. The sampling loops use only its methods, and never read its arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Cache(NamedTuple):
    """The attention keys and values of tokens that a model call does not compute again.

    `keys` and `values` are each an array [N B G S K], or any pytree of such arrays if the layers
    differ in shape. The axes are N layers, B rows, G key/value heads, S slots and the head width K.
    `positions` gives the position in the row of the token that each slot holds.
    """

    keys: Any
    values: Any
    positions: Int[Array, "B S"]  # -1 where a slot is empty.

    def _mapped(self, function: Callable[..., Any], positions: Any, *others: "Cache") -> "Cache":
        keys, values = jax.tree.map(function, *(cache[:2] for cache in (self, *others)))
        return Cache(keys, values, positions)

    def empty(self, slots: int) -> "Cache":
        return self._mapped(
            lambda x: jnp.zeros((*x.shape[:3], slots, x.shape[4]), x.dtype),
            jnp.full((len(self.positions), slots), -1, jnp.int32),
        )

    def ring(self, slots: int) -> "Cache":
        """Returns a ring buffer of size `slots` that holds the last `slots` positions."""
        recent = self.positions > self.positions.max(axis=1, keepdims=True) - slots
        return self.empty(slots).write(self.only(recent))

    def write(self, new: "Cache") -> "Cache":
        """Returns the cache with `new` added. Position p goes to slot p mod S, evicting p - S."""
        size = self.positions.shape[1]
        slot = jnp.where(new.positions >= 0, new.positions % size, size)

        def put(old: Array, values: Array, slot: Int[Array, " n"]) -> Array:
            return old.at[slot].set(values, mode="drop")

        # With every leading axis vmapped, XLA writes in place, and each device writes its shard.
        put_all = jax.vmap(jax.vmap(jax.vmap(put, (0, 0, None))), (0, 0, None))
        positions = jax.vmap(put)(self.positions, new.positions, slot)
        return self._mapped(lambda old, values: put_all(old, values, slot), positions, new)

    def after(self, logits: Float[Array, "B n V"]) -> "Cache":
        """Returns these new entries, as a value that depends on the `logits` of their pass.

        XLA then knows that the pass has read the old cache, and writes to it without copying it.
        """
        bits = logits[:, :1, 0].astype(jnp.float32).view(jnp.int32)
        return self.only(bits != 0x7FA5A5A5)  # No arithmetic gives this signalling NaN.

    def only(self, kept: Bool[Array, "B #S"]) -> "Cache":
        return self._replace(positions=jnp.where(kept, self.positions, -1))

    def at(
        self, array: Float[Array, "N B G S K"], positions: Int[Array, "B n"]
    ) -> Float[Array, "B n K"]:
        """Reads `positions` from the first layer and head of one of its arrays. Absent is 0."""
        held = (self.positions[:, None] == positions[..., None]) & (positions[..., None] >= 0)
        found = jnp.take_along_axis(array[0, :, 0], held.argmax(axis=-1, keepdims=True), axis=1)
        return jnp.where(held.any(axis=-1, keepdims=True), found, 0)

    def batch_axes(self) -> "Cache":
        """Returns a cache that has each array's batch axis in place of that array."""
        return self._mapped(lambda _: 1, 0)

    def merged(self) -> "Cache":
        """Merges the caches of calls that were vmapped over the same positions."""
        return self._mapped(lambda x: x.reshape(-1, *x.shape[2:]), self.positions[0])

    def unmerged(self, calls: int) -> "Cache":
        """Undoes `merged`."""
        positions = jnp.stack([self.positions] * calls)
        return self._mapped(lambda x: x.reshape(calls, -1, *x.shape[1:]), positions)
