"""The key/value cache. Its axes are N layers, G key/value heads and K, the head width."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Cache(NamedTuple):
    """The attention keys and values of tokens that a model call does not compute again.

    `positions` gives the position in the row of the token that each of the S slots holds.
    """

    keys: Float[Array, "N B G S K"]
    values: Float[Array, "N B G S K"]
    positions: Int[Array, "B S"]  # -1 where a slot is empty.

    def ring(self, slots: int) -> "Cache":
        """Returns a ring buffer of size `slots` that holds the last `slots` positions."""
        layers, rows, groups, _, width = self.keys.shape
        zeros = jnp.zeros((layers, rows, groups, slots, width), self.keys.dtype)
        recent = self.positions > self.positions.max(axis=1, keepdims=True) - slots
        return Cache(zeros, zeros, jnp.full((rows, slots), -1)).write(self.only(recent))

    def write(self, new: "Cache") -> "Cache":
        """Returns the cache with `new` added. Position p goes to slot p mod S, evicting p - S."""
        size = self.positions.shape[1]
        slot = jnp.where(new.positions >= 0, new.positions % size, size)

        def put(old: Array, values: Array, slot: Int[Array, " n"]) -> Array:
            return old.at[slot].set(values, mode="drop")

        # With every leading axis vmapped, XLA writes in place, and each device writes its shard.
        put_all = jax.vmap(jax.vmap(jax.vmap(put, (0, 0, None))), (0, 0, None))
        return Cache(
            put_all(self.keys, new.keys, slot),
            put_all(self.values, new.values, slot),
            jax.vmap(put)(self.positions, new.positions, slot),
        )

    def only(self, kept: Bool[Array, "B S"]) -> "Cache":
        return self._replace(positions=jnp.where(kept, self.positions, -1))
