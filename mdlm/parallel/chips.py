"""Compile-only devices, which let XLA compile for a chip that this machine does not have."""

import math
import os
import warnings
from importlib import util
from typing import Any

import jax
from jax.experimental import topologies

from mdlm.core.errors import InputError
from mdlm.model.config import is_compile_only

# XLA's `GpuDeviceInfoProto`. The figures are from `h100_sxm.txtpb` in github.com/openxla/xla.
_H100 = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_CHIPS: dict[str, tuple[str, dict[str, Any]]] = {"h100": ("NVIDIA H100 80GB HBM3", _H100)}
_PER_HOST = 8


def simulated_devices(chip: str | None, count: int | None) -> list[Any]:
    """Returns `count` compile-only devices of type `chip`.

    Without `chip` it returns `count` CPU devices, and with neither argument the real devices. Call
    it before JAX is first used, since it makes the CPU the default backend.
    """
    if chip or count:
        jax.config.update("jax_platforms", "cpu")
    if not chip:
        if count:
            jax.config.update("jax_num_cpu_devices", count)
        return jax.devices()
    if not any(util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise InputError(f"--chip={chip} needs XLA's GPU compiler; run `pip install 'mdlm[chips]'`")
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # That is JAX's default.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # The compiler would log that it has no device.
    kind, figures = _CHIPS[chip]
    fields = " ".join(f"{name}: {value}" for name, value in figures.items())
    target = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{kind}" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    per_host = math.gcd(count or 1, _PER_HOST)
    shape = f"1x{(count or 1) // per_host}x{per_host}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=shape
    ).devices


def compile_plan(lowered: Any, options: Any = None) -> Any:
    """Compiles a program only to inspect it.

    JAX caches programs for compile-only devices but cannot load them, so that warning is hidden.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
        return lowered.compile(options)


def chip_memory(device: Any) -> int | None:
    """Returns the memory of a compile-only device in bytes, or None for any other device."""
    sizes = {kind: figures["device_memory_size"] for kind, figures in _CHIPS.values()}
    return sizes.get(device.device_kind) if is_compile_only(device) else None
