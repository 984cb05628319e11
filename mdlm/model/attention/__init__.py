"""Grouped-query attention, and the choice among its implementations.

H is the number of query heads, G the number of K/V heads and K the width of a head.
"""

import functools
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from mdlm.core.errors import InputError
from mdlm.model import native
from mdlm.model.attention import chunked, cudnn, dense
from mdlm.model.attention.parts import Kernel, Part, pad_to_multiple
from mdlm.model.axes import batch_shards, partition
from mdlm.model.config import ModelConfig, is_compile_only
from mdlm.model.patterns import Pattern

Entries = tuple[Float[Array, "B G _ K"], Float[Array, "B G _ K"]]  # One layer's keys and values.


class CacheLayer(NamedTuple):
    """One layer of a cache, which is not sliced out yet, since that would copy it."""

    keys: Float[Array, "N B G S K"]
    values: Float[Array, "N B G S K"]
    layer: Int[Array, ""]

    def entries(self) -> Entries:
        return self.keys[self.layer], self.values[self.layer]


Cached = Entries | CacheLayer | None

# Dense attention takes calls with at most this many queries. On an accelerator, it also takes at
# most this many scores per device, which is 512 MiB in float32.
MAX_DENSE_QUERIES = 512
MAX_DENSE_SCORES = 2**27
# The head widths that each kernel takes. Narrower heads are padded with zeros.
_WIDTHS = dict.fromkeys(("cudnn_masked", "cudnn"), tuple(range(16, 129, 16)))
_WIDTHS |= dict.fromkeys(("splash_masked", "splash"), (64, 128, 256))


def attend(
    q: Float[Array, "B L H K"],
    own: Entries,
    cached: Cached,
    pattern: Pattern,
    config: ModelConfig,
    natively: bool = False,
) -> Float[Array, "B L H K"]:
    """Attends to a call's own keys and values, and to the cached ones, as `pattern` allows.

    The output at padding is finite, but depends on the implementation. With `natively`, the C++
    kernel takes the place of dense attention if it can.
    """
    slots = sum(entries[0].shape[-2] for entries in (own, cached) if entries)
    name = choose_path(q.shape, slots, q.dtype, config)
    if name == "dense" and natively and native.attends(q):
        # In the order of their positions, the sums do not depend on how a row is split into calls.
        layers = [_as_layer(entries) for entries in (cached, own) if entries]
        masks = [*([pattern.cached().mask()] if cached else []), pattern.own().mask()]
        return native.standing_in_for(_dense, native.attend)(q, layers, masks)
    parts = [Part(*own, pattern.own())]
    if cached:
        entries = cached.entries() if isinstance(cached, CacheLayer) else cached
        parts.append(Part(*entries, pattern.cached()))
    if name == "dense":
        return dense.attend(q, [dense.Keys(k, v, visibility.mask()) for k, v, visibility in parts])
    kernel, width = _kernel(name, pattern, config), q.shape[3]
    wider = min(each for each in _WIDTHS.get(name, [width]) if each >= width)
    widened = functools.partial(pad_to_multiple, multiple=wider, axis=3)
    q, parts = widened(q * width**-0.5), [Part(widened(k), widened(v), s) for k, v, s in parts]
    mixed = kernel(q, parts) if config.mesh is None else _by_shard(kernel, config.mesh, q, parts)
    return mixed[..., :width]


def _as_layer(entries: Entries | CacheLayer) -> CacheLayer:
    if isinstance(entries, CacheLayer):
        return entries
    return CacheLayer(entries[0][None], entries[1][None], jnp.int32(0))


def _dense(
    q: Float[Array, "B L H K"], layers: list[CacheLayer], masks: list[Array]
) -> Float[Array, "B L H K"]:
    return dense.attend(
        q, [dense.Keys(*x.entries(), m) for x, m in zip(layers, masks, strict=True)]
    )


def paths(device: Any, dtype: DTypeLike) -> list[str]:
    """The names of the attention implementations that run on `device` in `dtype`.

    `ModelConfig.attention` or `MDLM_ATTENTION` forces one of them at any length. The first,
    "dense", is the reference, and the last is the default for large calls.
    """
    names, dtype = ["dense", "chunked"], jnp.dtype(dtype)
    # cuDNN needs NVIDIA's driver even to compile.
    if device.platform == "gpu" and dtype.itemsize == 2 and not is_compile_only(device):
        major = device.compute_capability.partition(".")[0]  # On AMD's GPUs it is a name.
        if major.isdigit() and int(major) >= 8:
            names += ["cudnn_masked", "cudnn"]
    recent = device.platform == "tpu" and not device.device_kind.startswith(("TPU v2", "TPU v3"))
    if recent and dtype in (jnp.bfloat16, jnp.float32):
        names += ["splash_masked", "splash"]
    return names


def choose_path(shape: tuple[int, ...], keys: int, dtype: DTypeLike, config: ModelConfig) -> str:
    """The implementation for queries of `shape` [B L H K] that attend to `keys` slots."""
    name = config.attention or os.environ.get("MDLM_ATTENTION") or "auto"
    device, (rows, length, heads, width) = config.device, shape
    usable = [each for each in paths(device, dtype) if width <= max(_WIDTHS.get(each, [width]))]
    if name in usable:
        return name
    if name not in ("auto", "xla"):
        raise InputError(
            f"attention {name!r} cannot run {jnp.dtype(dtype)} heads of width {width} on "
            f"{device.device_kind}; set MDLM_ATTENTION to one of auto, xla, {', '.join(usable)}"
        )
    scores = rows * length * heads * keys // (config.mesh.size if config.mesh else 1)
    # The other paths copy the keys and values, which takes more than the scores of a few queries.
    small = scores <= MAX_DENSE_SCORES or length * heads <= config.kv_heads * width
    if length <= MAX_DENSE_QUERIES and (small or device.platform == "cpu"):
        return "dense"
    return "chunked" if name == "xla" else usable[-1]


def _kernel(name: str, pattern: Pattern, config: ModelConfig) -> Kernel:
    if name == "chunked":
        tile = chunked.CPU_TILE if config.device.platform == "cpu" else chunked.ACCELERATOR_TILE
        return functools.partial(chunked.attend, max_tile=tile)
    if name.startswith("cudnn"):
        return cudnn.kernel(pattern) if name == "cudnn" else cudnn.masked
    from mdlm.model.attention import splash  # Pallas is slow to import.

    return splash.kernel(pattern, config.local_reach) if name == "splash" else splash.masked


def _by_shard(
    kernel: Kernel, mesh: Mesh, q: Float[Array, "B L H K"], parts: list[Part]
) -> Float[Array, "B L H K"]:
    """XLA can split neither a kernel nor a loop over rows. Rows that do not divide stay whole."""
    batch = None if len(q) % batch_shards(mesh) else "batch"
    slots, entries = partition(batch, None, "heads"), partition(batch, "heads")
    specs = slots, [Part._make([entries, entries, partition(batch)])] * len(parts)
    split = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=slots, check_vma=False)
    return split(q, parts)
