"""Grouped-query attention, by the best way at hand. H query heads, G K/V heads, K head width."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from mdlm.model.attention import chunked, dense
from mdlm.model.attention.flash import Kernel, Part
from mdlm.model.axes import partition
from mdlm.model.config import ModelConfig
from mdlm.model.patterns import Pattern

Entries = tuple[Float[Array, "B G _ K"], Float[Array, "B G _ K"]]  # One layer's keys and values.

SHORT = 512  # So many queries may hold all their scores.


def attend(
    q: Float[Array, "B L H K"],
    own: Entries,
    cached: Entries | None,
    pattern: Pattern,
    config: ModelConfig,
) -> Float[Array, "B L H K"]:
    """What padding gets is finite, and depends on the way."""
    parts = [Part(*own, pattern.own())]
    if cached:
        parts.append(Part(*cached, pattern.cached()))
    if q.shape[1] <= SHORT or config.attention == "dense":
        return dense.attend(q, [dense.Keys(k, v, sight.mask()) for k, v, sight in parts])
    kernel = _kernel(q, pattern, config)
    return kernel(q, parts) if config.mesh is None else _by_shard(kernel, config.mesh, q, parts)


def _kernel(q: Float[Array, "B L H K"], pattern: Pattern, config: ModelConfig) -> Kernel:
    """Pallas is slow to import, so only an accelerator does."""
    platform, width = _fusing_platform(q.dtype) if config.attention == "auto" else None, q.shape[3]
    if platform == "gpu":
        from mdlm.model.attention import cudnn, triton

        general = triton.attend if width in triton.WIDTHS else chunked.attend
        return cudnn.before(general, pattern, width)
    if platform == "tpu":
        from mdlm.model.attention import splash

        return splash.before(chunked.attend, pattern, width, config.local_reach)
    return chunked.attend


def _fusing_platform(dtype: jnp.dtype) -> str | None:
    device = jax.local_devices()[0]
    if device.platform == "gpu":  # NVIDIA's from Ampere on. AMD's have a name for a capability.
        major = device.compute_capability.partition(".")[0]
        return "gpu" if major.isdigit() and int(major) >= 8 and dtype.itemsize == 2 else None
    return "tpu" if device.platform == "tpu" and dtype != jnp.float16 else None


def _by_shard(
    kernel: Kernel, mesh: Mesh, q: Float[Array, "B L H K"], parts: list[Part]
) -> Float[Array, "B L H K"]:
    """XLA can split neither a kernel nor a loop over rows. Rows that do not divide stay whole."""
    shards = math.prod(mesh.shape[axis] for axis in partition("batch")[0])
    batch = None if len(q) % shards else "batch"
    slots, entries = partition(batch, None, "heads"), partition(batch, "heads")
    specs = slots, [Part._make([entries, entries, partition(batch)])] * len(parts)
    split = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=slots, check_vma=False)
    return split(q, parts)
