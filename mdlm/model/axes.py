"""The sharding rules, which map logical axes to mesh axes."""

import math

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

MESH_AXES = ("data", "fsdp", "tensor")

_LOGICAL_TO_MESH = {
    "batch": ("data", "fsdp"),
    "embed": "fsdp",
    "heads": "tensor",
    "mlp": "tensor",
    # A mesh may not divide the vocabulary size, so embedding tables are sharded by width.
    "table": ("tensor", "fsdp"),
    "columns": "tensor",  # A table's width during use, and the logits (possibly uneven).
    "layers": None,
    None: None,
}


def partition(*logical_axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(_LOGICAL_TO_MESH[axis] for axis in logical_axes))


def batch_shards(mesh: Mesh | None) -> int:
    return math.prod(mesh.shape[axis] for axis in partition("batch")[0]) if mesh else 1


def constrain(
    mesh: Mesh | None, x: Shaped[Array, "*shape"], *logical_axes: str | None
) -> Shaped[Array, "*shape"]:
    """Constrains the sharding of an activation. Axes that are not named are replicated."""
    if mesh is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, partition(*logical_axes)))
