"""The one table from logical axes to mesh axes."""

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
    # Vocabularies come in sizes that no mesh divides, so a table is stored split by its width.
    "table": ("tensor", "fsdp"),
    "columns": "tensor",  # A table's width while in use, and the logits, which may split unevenly.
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
    """Pins the sharding of an activation. The axes that are left out are whole."""
    if mesh is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, partition(*logical_axes)))
