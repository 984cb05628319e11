"""Grouped-query attention, by the best way at hand. H query heads, G K/V heads, K head width."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from mdlm.model.attention import chunked, dense
from mdlm.model.attention.flash import Kernel, Part
from mdlm.model.axes import batch_shards, partition
from mdlm.model.config import ModelConfig
from mdlm.model.patterns import Pattern

Entries = tuple[Float[Array, "B G _ K"], Float[Array, "B G _ K"]]  # One layer's keys and values.

SHORT = 512  # So many queries may hold all their scores.
_WIDTHS = {"gpu": (32, 64, 128), "tpu": (64, 128, 256)}  # Narrower heads get zeros added.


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
    if q.shape[1] <= SHORT or config.dense_attention:
        return dense.attend(q, [dense.Keys(k, v, sight.mask()) for k, v, sight in parts])
    width = q.shape[3]
    kernel, wider = _kernel(width, q.dtype, pattern, config)

    def widened(x: Float[Array, "B a b K"]) -> Float[Array, "B a b _"]:
        return jnp.pad(x, [(0, 0)] * 3 + [(0, wider - width)])

    q, parts = widened(q * width**-0.5), [Part(widened(k), widened(v), s) for k, v, s in parts]
    mixed = kernel(q, parts) if config.mesh is None else _by_shard(kernel, config.mesh, q, parts)
    return mixed[..., :width]


def _kernel(
    width: int, dtype: jnp.dtype, pattern: Pattern, config: ModelConfig
) -> tuple[Kernel, int]:
    """And the head width that it takes. Pallas is slow to import, so only an accelerator does."""
    plain = os.environ.get("MDLM_ATTENTION") == "xla"
    platform = None if plain else _fusing_platform(config.device, dtype)
    if platform is None or width > max(_WIDTHS[platform]):
        return chunked.attend, width
    wider = min(each for each in _WIDTHS[platform] if each >= width)
    if platform == "gpu":
        from mdlm.model.attention import cudnn, triton

        if config.chip:  # cuDNN compiles only on a real device.
            return triton.attend, wider
        return cudnn.before(triton.attend, pattern), wider
    from mdlm.model.attention import splash, static_splash

    return static_splash.before(splash.attend, pattern, config.local_reach), wider


def _fusing_platform(device: Any, dtype: jnp.dtype) -> str | None:
    if device.platform == "gpu":  # NVIDIA's from Ampere on. AMD's have a name for a capability.
        major = device.compute_capability.partition(".")[0]
        return "gpu" if major.isdigit() and int(major) >= 8 and dtype.itemsize == 2 else None
    recent = device.platform == "tpu" and not device.device_kind.startswith(("TPU v2", "TPU v3"))
    return "tpu" if recent and dtype in (jnp.bfloat16, jnp.float32) else None


def _by_shard(
    kernel: Kernel, mesh: Mesh, q: Float[Array, "B L H K"], parts: list[Part]
) -> Float[Array, "B L H K"]:
    """XLA can split neither a kernel nor a loop over rows. Rows that do not divide stay whole."""
    batch = None if len(q) % batch_shards(mesh) else "batch"
    slots, entries = partition(batch, None, "heads"), partition(batch, "heads")
    specs = slots, [Part._make([entries, entries, partition(batch)])] * len(parts)
    split = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=slots, check_vma=False)
    return split(q, parts)
