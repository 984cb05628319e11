"""The data that belongs to each row of a batch, and that moves with it through refilling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key


class Requests(NamedTuple):
    """A pytree with a leading batch axis. Under `vmap` it describes one row.

    `settings` override the fields of the sampler's rules row by row. A name such as `temperature`
    applies to every rule that has the field, and one such as `constraint.span` to that rule alone.
    `steps` replaces the sampler's step budget, and `stops` the shared `Stops`.
    A setting that all rows share stays in the sampler, where it costs nothing per row.
    """

    keys: Key[Array, "*B"]
    numbers: Int[Array, "*B"]  # Each row's index in the batch in which it was submitted.
    settings: dict[str, Any]

    @classmethod
    def of(cls, keys: Any, **settings: Any) -> "Requests":
        return keys if isinstance(keys, Requests) else cls(keys, jnp.arange(len(keys)), settings)

    def keys_at(self, positions: Int[Array, " n"]) -> Key[Array, " n"]:
        """Returns one row's PRNG key for each of `positions`."""
        return jax.vmap(jax.random.fold_in, (None, 0))(self.keys, positions)
