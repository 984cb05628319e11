"""The one table from logical axes to mesh axes."""

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Shaped

MESH_AXES = ("data", "fsdp", "tensor")

_LOGICAL_TO_MESH = {
    "batch": ("data", "fsdp"),
    "embed": "fsdp",
    "heads": "tensor",
    "mlp": "tensor",
    "vocab": None,  # Vocabularies come in sizes that no mesh divides.
    "layers": None,
    None: None,
}


def partition(*logical_axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(_LOGICAL_TO_MESH[axis] for axis in logical_axes))


def constrain(x: Shaped[Array, "*shape"], *logical_axes: str | None) -> Shaped[Array, "*shape"]:
    """Pins the sharding of an activation, when traced under a mesh."""
    if jax.sharding.get_abstract_mesh().empty:
        return x
    return jax.lax.with_sharding_constraint(x, partition(*logical_axes))
