"""Grouped-query attention, by the best way at hand. H query heads, G K/V heads, K head width."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mdlm.errors import InputError
from mdlm.model.attention import chunked, dense
from mdlm.model.attention.flash import Kernel, Part
from mdlm.model.axes import batch_shards, partition
from mdlm.model.config import ModelConfig
from mdlm.model.patterns import Pattern

Entries = tuple[Float[Array, "B G _ K"], Float[Array, "B G _ K"]]  # One layer's keys and values.

SHORT = 512  # So many queries may hold all their scores.
# The head widths that each kernel takes. Narrower heads are padded with zeros.
_WIDTHS = dict.fromkeys(("triton", "cudnn"), (32, 64, 128))
_WIDTHS |= dict.fromkeys(("splash", "static_splash"), (64, 128, 256))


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
    name = _path(q, config)
    if name == "dense":
        return dense.attend(q, [dense.Keys(k, v, sight.mask()) for k, v, sight in parts])
    width = q.shape[3]
    kernel = _kernel(name, pattern, config)
    wider = min(each for each in _WIDTHS.get(name, [width]) if each >= width)

    def widened(x: Float[Array, "B a b K"]) -> Float[Array, "B a b _"]:
        return jnp.pad(x, [(0, 0)] * 3 + [(0, wider - width)])

    q, parts = widened(q * width**-0.5), [Part(widened(k), widened(v), s) for k, v, s in parts]
    mixed = kernel(q, parts) if config.mesh is None else _by_shard(kernel, config.mesh, q, parts)
    return mixed[..., :width]


def paths(device: Any, dtype: DTypeLike) -> list[str]:
    """The names of the attention implementations that run on `device` in `dtype`.

    `ModelConfig.attention` or `MDLM_ATTENTION` forces one of them at any length. The first,
    "dense", is the reference.
    """
    names, dtype = ["dense", "chunked"], jnp.dtype(dtype)
    if device.platform == "gpu":  # NVIDIA's from Ampere on. AMD's have a name for a capability.
        major = device.compute_capability.partition(".")[0]
        if major.isdigit() and int(major) >= 8 and dtype.itemsize == 2:
            names += ["triton", "cudnn"]
    recent = device.platform == "tpu" and not device.device_kind.startswith(("TPU v2", "TPU v3"))
    if recent and dtype in (jnp.bfloat16, jnp.float32):
        names += ["splash", "static_splash"]
    return names


def _path(q: Float[Array, "B L H K"], config: ModelConfig) -> str:
    """The name of the implementation for this call."""
    name = config.attention or os.environ.get("MDLM_ATTENTION") or "auto"
    usable = paths(config.device, q.dtype)
    usable = [each for each in usable if each not in _WIDTHS or q.shape[3] <= max(_WIDTHS[each])]
    if name in usable:
        return name
    if name not in ("auto", "xla"):
        raise InputError(
            f"attention {name!r} cannot run {q.dtype} heads of width {q.shape[3]} on "
            f"{config.device.device_kind}; set MDLM_ATTENTION to one of auto, {', '.join(usable)}"
        )
    if q.shape[1] <= SHORT:
        return "dense"
    return "chunked" if name == "xla" else usable[-1]


def _kernel(name: str, pattern: Pattern, config: ModelConfig) -> Kernel:
    """Pallas is slow to import, so each kernel is imported only when it is used."""
    if name == "chunked":
        return chunked.attend
    if name in ("triton", "cudnn"):
        from mdlm.model.attention import cudnn, triton

        if name == "triton" or config.chip:  # cuDNN compiles only on a real device.
            return triton.attend
        return cudnn.before(triton.attend, pattern)
    from mdlm.model.attention import splash, static_splash

    if name == "splash":
        return splash.attend
    return static_splash.before(splash.attend, pattern, config.local_reach)


def _by_shard(
    kernel: Kernel, mesh: Mesh, q: Float[Array, "B L H K"], parts: list[Part]
) -> Float[Array, "B L H K"]:
    """XLA can split neither a kernel nor a loop over rows. Rows that do not divide stay whole."""
    batch = None if len(q) % batch_shards(mesh) else "batch"
    slots, entries = partition(batch, None, "heads"), partition(batch, "heads")
    specs = slots, [Part._make([entries, entries, partition(batch)])] * len(parts)
    split = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=slots, check_vma=False)
    return split(q, parts)
