"""Optional C++ kernels for sampling on an x86-64 CPU, where a pass has few rows.

XLA repacks a product's weights, and copies a layer's part of the cache, on every call. These
kernels read both where they lie. Each call names the XLA function that it equals, which supplies
its derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from mdlm.core.cpu import cpu_flags
from mdlm.model.native.build import available as available


def multiplies(rows: int, matrices: Sequence[Shaped[Array, "_ I"]]) -> bool:
    """Returns whether `products` takes these, and is faster than XLA."""
    narrow, flags = matrices[0].dtype != jnp.float32, cpu_flags()
    # XLA's products catch up as the rows grow, and soonest if they run on AMX.
    most = 128 if "avx512f" in flags else rows if narrow else 32
    most = 16 if narrow and "amx_bf16" in flags else most
    return (
        rows <= most and all(len(x) >= 4 and x.shape[1] % 64 == 0 for x in matrices) and available()
    )


def products(
    rows: Float[Array, "N I"],
    matrices: Sequence[Shaped[Array, "_ I"]],
    scales: Sequence[Float[Array, " _"]] = (),
) -> list[Float[Array, "N _"]]:
    """Returns `rows @ matrix.T` for each matrix, after converting the rows to its dtype."""
    shapes = [jax.ShapeDtypeStruct((len(rows), len(x)), jnp.float32) for x in matrices]
    call = jax.ffi.ffi_call("mdlm_products", shapes, vmap_method="sequential")
    return list(call(rows.astype(jnp.float32), *matrices, *scales))


def lookup(table: Float[Array, "V D"], tokens: Int[Array, "B L"]) -> Float[Array, "B L D"]:
    """Returns rows of a bfloat16 table in float32. XLA would first convert the whole table."""
    shape = jax.ShapeDtypeStruct((*tokens.shape, table.shape[1]), jnp.float32)
    rows = jnp.where(tokens < 0, tokens + len(table), tokens).clip(0, len(table) - 1)
    return jax.ffi.ffi_call("mdlm_lookup", shape, vmap_method="sequential")(
        table, rows.astype(jnp.int32)
    )


def means(x: Float[Array, "*B D"]) -> Float[Array, "*B 1"]:
    """Averages the last axis, a multiple of 16 long, in an order that no other axis changes."""
    rows = x.reshape(-1, x.shape[-1])
    shape = jax.ShapeDtypeStruct((len(rows),), jnp.float32)
    found = jax.ffi.ffi_call("mdlm_means", shape, vmap_method="sequential")(rows)
    return found.reshape(*x.shape[:-1], 1)


def attends(q: Float[Array, "B L H K"]) -> bool:
    return q.dtype == jnp.float32 and q.shape[3] % 32 == 0 and available()


def attend(
    q: Float[Array, "B L H K"], layers: Sequence[Any], masks: Sequence[Bool[Array, "B #L _"]]
) -> Float[Array, "B L H K"]:
    """Attends to one or two `CacheLayer`s, each under its mask."""
    inputs = []
    for (keys, values, layer), mask in zip(layers, masks, strict=True):
        keys, values = keys.astype(jnp.float32), values.astype(jnp.float32)
        inputs += [keys, values, jnp.broadcast_to(mask, (*q.shape[:2], keys.shape[3])), layer]
    shape = jax.ShapeDtypeStruct(q.shape, jnp.float32)
    return jax.ffi.ffi_call("mdlm_attention", shape, vmap_method="sequential")(q, *inputs)


def standing_in_for(reference: Callable[..., Any], kernel: Callable[..., Any]) -> Any:
    """Returns `kernel`, which is replaced by `reference` wherever it is differentiated."""
    function = jax.custom_jvp(lambda *inputs: kernel(*inputs))
    function.defjvp(lambda inputs, tangents: jax.jvp(reference, inputs, tangents))
    return function
