"""Moves batches between hosts and a device mesh. A mesh of None means the default device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int, Shaped

from mdlm.core.sizes import round_up
from mdlm.model.axes import batch_shards, partition
from mdlm.sampling.denoiser import Denoiser


def mesh_of(denoiser: Denoiser) -> Mesh | None:
    return getattr(denoiser, "mesh", None)


def device_of(denoiser: Denoiser) -> Any:
    """Returns one of the devices that the denoiser runs on."""
    return getattr(denoiser, "device", None) or jax.local_devices()[0]


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, partition("batch"))


def fitting_rows(count: int, mesh: Mesh | None) -> int:
    """Returns the smallest batch size of at least `count` that divides evenly over the mesh."""
    return round_up(count, batch_shards(mesh))


def spread(rows: Any, mesh: Mesh | None) -> Any:
    """Shards a batch over the mesh by rows. Every host must pass the full batch."""

    def put(x: Any) -> Array:
        if mesh is None:
            return jnp.asarray(x)
        return jax.make_array_from_callback(x.shape, by_rows(mesh), np.asarray(x).__getitem__)

    return jax.tree.map(put, rows)


def gathered(tree: Any) -> Any:
    """Returns the full arrays as NumPy on every host. All hosts must call it."""

    def whole(x: Array) -> Any:
        return x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)

    return jax.device_get(jax.tree.map(whole, tree))


class HostShard(NamedTuple):
    """The part of a training batch that this host's devices hold."""

    mesh: Mesh
    batch_size: int

    @property
    def rows(self) -> Int[np.ndarray, " n"]:
        held = by_rows(self.mesh).addressable_devices_indices_map((self.batch_size,))
        return np.unique([np.arange(self.batch_size)[index] for index in held.values()])

    def put(self, rows: Any) -> Any:
        """Builds the global sharded batch from this host's rows."""

        def whole(x: Shaped[np.ndarray, "n *rest"]) -> Array:
            shape = self.batch_size, *x.shape[1:]
            return jax.make_array_from_process_local_data(by_rows(self.mesh), x, shape)

        return jax.tree.map(whole, rows)

    def get(self, x: Shaped[Array, "B *rest"]) -> Shaped[np.ndarray, "n *rest"]:
        """Returns this host's rows of an array that is sharded `by_rows`."""
        shards = {shard.index[0].start or 0: shard.data for shard in x.addressable_shards}
        return np.concatenate([shards[start] for start in sorted(shards)])
