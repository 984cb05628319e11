"""Multiplies rows by weights, in each precision and for each way of storing a kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mdlm.model import native
from mdlm.model.config import ModelConfig
from mdlm.model.int8 import Int8Kernel, int8_product
from mdlm.model.stacks import TransposedKernel

_kept = jax.lax.optimization_barrier


def products(
    config: ModelConfig, rows: Float[Array, "N I"], kernels: Sequence[Any], dtype: Any
) -> list[Float[Array, "N _"]]:
    """Returns `rows @ kernel` in `dtype` for each kernel, with inputs in the model's precision.

    A kernel is an array [I, O], a `TransposedKernel` or an `Int8Kernel`.
    """
    by_xla = functools.partial(_by_xla, config, dtype)
    if config.native_kernels and all(isinstance(x, TransposedKernel | Int8Kernel) for x in kernels):
        matrices = [x.matrix for x in kernels]
        ready = all(x.dtype in (config.precision, jnp.int8) for x in matrices)
        if ready and native.multiplies(len(rows), matrices):
            return native.standing_in_for(by_xla, _natively)(rows, [*kernels])
    return by_xla(rows, kernels)


def _natively(rows: Float[Array, "N I"], kernels: Sequence[Any]) -> list[Float[Array, "N _"]]:
    return native.products(rows, *zip(*kernels, strict=True))


def _by_xla(
    config: ModelConfig, dtype: Any, rows: Float[Array, "N I"], kernels: Sequence[Any]
) -> list[Float[Array, "N _"]]:
    on_cpu, count = config.device.platform == "cpu", len(rows)

    def product(kernel: Any) -> Float[Array, "N _"]:
        # A CPU multiplies narrow types fast only from 8 rows.
        padded = jnp.pad(rows, [(0, max(8 - count, 0) * on_cpu), (0, 0)])
        if isinstance(kernel, Int8Kernel):
            return int8_product(padded, kernel)[:count]
        if not isinstance(kernel, TransposedKernel):
            if rows.dtype != config.precision:
                return _mixed(padded, kernel)[:count]
            return jnp.matmul(rows, kernel.astype(rows.dtype), preferred_element_type=dtype)
        matrix = kernel.matrix.astype(config.precision)
        if matrix.dtype == jnp.bfloat16:
            return _unhoisted(padded.astype(matrix.dtype), matrix)[:count]
        return _transposed(rows, matrix)

    return [product(kernel).astype(dtype) for kernel in kernels]


def _wide(a: Float[Array, "N I"], b: Float[Array, "I O"]) -> Float[Array, "N O"]:
    """Multiplies into float32, which is the only form in which a CPU keeps bfloat16 inputs."""
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _transposed(rows: Float[Array, "N I"], matrix: Float[Array, "O I"]) -> Float[Array, "N O"]:
    """XLA repacks the right operand on every call, so a few rows take the weights' place there."""
    return _kept(_wide(matrix, _kept(rows.T))).T if len(rows) <= 128 else _wide(rows, matrix.T)


def _unhoisted(rows: Float[Array, "N I"], matrix: Float[Array, "O I"]) -> Float[Array, "N O"]:
    """Keeps XLA from widening all layers' weights at once, on a CPU where it must widen them."""
    return jax.lax.cond(
        jnp.isnan(matrix[0, 0]),
        lambda: jnp.full((len(rows), len(matrix)), jnp.nan, jnp.float32),
        lambda: _transposed(rows, matrix),
    )


def _mixed_forward(rows: Float[Array, "N I"], kernel: Float[Array, "I O"]) -> Any:
    rows = rows.astype(jnp.bfloat16)
    return _wide(rows, kernel.astype(jnp.bfloat16)), (rows, kernel)


def _mixed_backward(inputs: tuple[Array, Array], grad: Float[Array, "N O"]) -> Any:
    (rows, kernel), grad = inputs, grad.astype(jnp.bfloat16)
    of_kernel = _wide(_kept(rows.T), grad).astype(kernel.dtype)
    return _wide(grad, kernel.astype(jnp.bfloat16).T), of_kernel


# Multiplies float32 rows in bfloat16. JAX's own gradient would multiply in float32.
_mixed = jax.custom_vjp(lambda rows, kernel: _mixed_forward(rows, kernel)[0])
_mixed.defvjp(_mixed_forward, _mixed_backward)
