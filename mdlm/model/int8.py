"""Symmetric int8 quantisation, with one scale for each output of a kernel and each row of inputs.

A few features of a language model are far larger than the rest, and would set the whole row's
scale. So both operands are first multiplied by an orthogonal Hadamard matrix, which spreads each
feature over up to 64 and leaves their product unchanged (QuaRot, arXiv 2404.00456).
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int8


class Int8Kernel(NamedTuple):
    """A quantised kernel, or a stack of them. The fields are arrays or their shapes."""

    matrix: Any  # [*N, O, I], which is the kernel's transpose.
    scales: Any  # [*N, O]


class QuantizedTable(NamedTuple):
    """An embedding table that is tied to the head, with a quantised copy for use as the head."""

    rows: Any  # [V, D]
    head: Int8Kernel


def is_quantized(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Int8Kernel))
    return any(isinstance(leaf, Int8Kernel) for leaf in leaves)


def quantize_rows(x: Float[Array, "*N I"]) -> tuple[Int8[Array, "*N I"], Float[Array, "*N"]]:
    """Returns the rotated rows as whole numbers from -127 to 127, and the scale of each."""
    size = math.gcd(x.shape[-1], 64)
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, size)
    hadamard = jnp.asarray(signs / math.sqrt(size), jnp.float32)
    x = jnp.einsum("...i,ij->...j", blocks, hadamard, precision="highest").reshape(x.shape)
    scales = jnp.maximum(jnp.abs(x).max(axis=-1), 1e-30) / 127
    return jnp.round(x / scales[..., None]).astype(jnp.int8), scales


def int8_product(rows: Float[Array, "N I"], kernel: Int8Kernel) -> Float[Array, "N O"]:
    values, scales = quantize_rows(rows)
    sums = jnp.einsum("ni,oi->no", values, kernel.matrix, preferred_element_type=jnp.int32)
    return sums * (scales[:, None] * kernel.scales[None])


def quantized(kernel: Any, transposed: bool = False) -> Int8Kernel:
    """Quantises a kernel [*N, I, O] or its transpose, or the shape of one. Keeps its sharding."""
    shape, shardings = [*kernel.shape], Int8Kernel(kernel.sharding, kernel.sharding)
    order = [*range(kernel.ndim - 2), *((-2, -1) if transposed else (-1, -2))]
    if isinstance(sharding := kernel.sharding, NamedSharding):
        axes = [*sharding.spec, *[None] * (kernel.ndim - len(sharding.spec))]
        axes = [axes[i] for i in order]
        specs = PartitionSpec(*axes), PartitionSpec(*axes[:-1])
        shardings = Int8Kernel(*(NamedSharding(sharding.mesh, spec) for spec in specs))
    if isinstance(kernel, jax.ShapeDtypeStruct):
        shape = [shape[i] for i in order]
        return Int8Kernel(
            jax.ShapeDtypeStruct(shape, jnp.int8, sharding=shardings.matrix),
            jax.ShapeDtypeStruct(shape[:-1], jnp.float32, sharding=shardings.scales),
        )
    return jax.block_until_ready(_quantizer(shardings)(kernel, transposed))


@functools.cache
def _quantizer(shardings: Int8Kernel) -> Any:
    def quantize(kernel: Float[Array, "*N _ _"], transposed: bool) -> Int8Kernel:
        if kernel.ndim > 2:  # One layer at a time is in float32.
            return jax.lax.map(lambda layer: quantize(layer, transposed), kernel)
        return Int8Kernel(*quantize_rows(kernel if transposed else kernel.T))

    return jax.jit(quantize, static_argnums=1, out_shardings=shardings)
