"""The device mesh, and where the training state lies on it."""

from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from mdlm.errors import InputError
from mdlm.model.axes import MESH_AXES
from mdlm.sizes import round_up


def make_mesh(config: ConfigDict) -> Mesh:
    """All devices as (data, fsdp, tensor), if the model and the batch divide that way."""
    devices, fsdp, tensor = jax.device_count(), config.mesh.fsdp, config.mesh.tensor
    if devices % (fsdp * tensor):
        raise InputError(
            f"mesh.fsdp={fsdp} times mesh.tensor={tensor} does not divide the {devices} "
            "device(s) here; lower them"
        )
    parts = {
        "model.width": (fsdp, "mesh.fsdp"),
        "model.heads": (tensor, "mesh.tensor"),
        "model.kv_heads": (tensor, "mesh.tensor"),
        "model.mlp_width": (tensor, "mesh.tensor"),
        "train.batch_size": (
            devices // tensor * config.train.accumulation,
            "train.accumulation times the devices that share a batch",
        ),
    }
    for field, (count, reason) in parts.items():
        if config[field] % count:
            raise InputError(
                f"{field}={config[field]} is no multiple of {count} ({reason}); "
                f"set --config.{field}={round_up(config[field], count)}"
            )
    shape = devices // (fsdp * tensor), fsdp, tensor
    return jax.make_mesh(shape, MESH_AXES, axis_types=(AxisType.Auto,) * len(shape))


def shard_like_params(tree: Any, partitions: dict[str, PartitionSpec], mesh: Mesh) -> Any:
    """Shardings for `tree`: a leaf under a weight's name lies as that weight does."""

    def sharding(path: tuple[Any, ...], _: Any) -> NamedSharding:
        name = getattr(path[-1], "key", "")
        return NamedSharding(mesh, partitions.get(name, PartitionSpec()))

    return jax.tree.map_with_path(sharding, tree)
