"""Validates the shape of the device mesh and maps it onto the hardware."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from mdlm.core.errors import InputError, suggest
from mdlm.core.sizes import round_up
from mdlm.model.axes import MESH_AXES


def make_mesh(
    axes: Mapping[str, Any],
    model: Mapping[str, Any],
    rows: tuple[int, int] = (0, 1),
    devices: Sequence[Any] = (),
) -> Mesh:
    """Returns a (data, fsdp, tensor) mesh. `rows` is (batch size, number of micro-batches)."""
    devices = devices or jax.devices()
    shape = mesh_shape(axes, len(devices), model, rows)
    return Mesh(arrange(devices, shape), MESH_AXES, axis_types=(AxisType.Auto,) * 3)


def mesh_shape(
    axes: Mapping[str, Any], devices: int, model: Mapping[str, Any], rows: tuple[int, int] = (0, 1)
) -> tuple[int, int, int]:
    """Returns the sizes of the (data, fsdp, tensor) axes.

    If `axes` do not fit the devices, the model or the batch, the error suggests the nearest that
    do.
    """
    for name, value in axes.items():
        if name not in ("fsdp", "tensor", "cluster"):
            raise InputError(f"unknown mesh axis {name!r}; {suggest(name, MESH_AXES[1:])}")
        if name != "cluster" and (type(value) is not int or value < (name == "tensor")):
            raise InputError(f"mesh.{name} is {value!r}; set it to a whole number of 1 or more")
    tensor = axes.get("tensor", 1)
    fsdp = axes.get("fsdp", 1) or max(devices // tensor, 1)
    if not (cause := _misfit(fsdp, tensor, devices, model, rows)):
        return devices // (fsdp * tensor), fsdp, tensor

    def distance(other: tuple[int, ...]) -> float:
        """Favors the same number of weight shards, since that decides what fits in memory."""
        logs = math.log(other[0] / fsdp), math.log(other[1] / tensor)
        return 2 * abs(sum(logs)) + abs(logs[0]) + abs(logs[1])

    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    shapes = sorted(itertools.product(divisors, divisors), key=distance)
    nearest = next(shape for shape in shapes if not _misfit(*shape, devices, model, (0, 1)))
    fitting = next((shape for shape in shapes if not _misfit(*shape, devices, model, rows)), None)

    def flags(shape: tuple[int, ...]) -> str:
        return f"--config.mesh.fsdp={shape[0]} --config.mesh.tensor={shape[1]}"

    fixes = [f"the nearest mesh that fits is {flags(fitting)}"] if fitting else []
    if fitting != nearest:
        size = round_up(rows[0], devices // nearest[1] * rows[1])
        mesh = "" if nearest == (fsdp, tensor) else f"{flags(nearest)} "
        fixes.append(f"set {mesh}--config.train.batch_size={size}")
    raise InputError(f"{cause}; {', or '.join(fixes)}")


def _misfit(
    fsdp: int, tensor: int, devices: int, model: Mapping[str, Any], rows: tuple[int, int]
) -> str:
    if devices % (fsdp * tensor):
        return (
            f"mesh.fsdp={fsdp} times mesh.tensor={tensor} does not divide the {devices} device(s)"
        )
    sizes = {f"model.{name}": model[name] for name in ("heads", "kv_heads", "mlp_width")}
    parts = [(field, size, tensor, "mesh.tensor") for field, size in sizes.items()]
    sharing = "train.accumulation times the devices that share a batch"
    parts += [
        ("model.width", model["width"], fsdp * tensor, "mesh.fsdp times mesh.tensor"),
        ("train.batch_size", rows[0], devices // tensor * rows[1], sharing),
    ]
    causes = (f"{f}={size} is no multiple of {n} ({why})" for f, size, n, why in parts if size % n)
    return next(causes, "")


def arrange(devices: Sequence[Any], shape: Sequence[int]) -> Any:
    """Arranges devices so that slow links between slices or nodes go to data first, then fsdp."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across = []
    for size in shape:
        across.append(math.gcd(size, slices))
        slices //= across[-1]
    within = [size // count for size, count in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )
