"""Linear layers, norms and MLPs. Each returns its input's dtype, whatever its weights' dtype."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Key, PRNGKeyArray

from mdlm.model import native
from mdlm.model.config import ModelConfig
from mdlm.model.products import products

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def normal(key: PRNGKeyArray, std: float, shape: tuple[int, int], *axes: str | None) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(key, shape), logical_axes=axes)


def zeros(shape: tuple[int, ...], *axes: str | None) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape), logical_axes=axes)


class Linear(nnx.Module):
    """A dense layer. With LoRA (arXiv 2106.09685), W = kernel + lora_a lora_b alpha / rank."""

    def __init__(
        self,
        config: ModelConfig,
        key: PRNGKeyArray,
        shape: tuple[int, int],
        *axes: str | None,
        gain: float = 1.0,
        bias: bool = False,
        lora: bool = True,
    ) -> None:
        self.config, rank = config, config.lora_rank * lora
        self.kernel = normal(key, gain * shape[0] ** -0.5, shape, *axes)
        self.bias = zeros(shape[1:], axes[1]) if bias else nnx.data(None)
        self.lora_scale = config.lora_alpha / rank if rank else 0.0
        if rank:
            key = jax.random.fold_in(key, 1)
            a = shape[0] ** -0.5 * jax.random.normal(key, (shape[0], rank))
            self.lora_a = nnx.LoRAParam(a, logical_axes=(axes[0], None))
            self.lora_b = nnx.LoRAParam(jnp.zeros((rank, shape[1])), logical_axes=(None, axes[1]))

    def __call__(self, x: Float[Array, "B L I"]) -> Float[Array, "B L O"]:
        return project(x, self)[0]

    def with_extras(self, rows: Float[Array, "N I"], y: Float[Array, "N O"]) -> Float[Array, "N O"]:
        """Adds the adapter and the bias to `y`, which is the product with the kernel."""
        if self.lora_scale:
            a, b = self.lora_a[...].astype(y.dtype), self.lora_b[...].astype(y.dtype)
            y += (self.lora_scale * (rows @ a)) @ b
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)[None]


def project(x: Float[Array, "B L I"], *layers: Linear) -> list[Float[Array, "B L _"]]:
    """Applies several dense layers to one input, which lets them share a pass over it."""
    rows = x.reshape(-1, x.shape[-1])  # A plain matrix product has the faster CPU gradient.
    ys = products(layers[0].config, rows, [each.kernel.get_value() for each in layers], x.dtype)
    pairs = zip(layers, ys, strict=True)
    return [layer.with_extras(rows, y).reshape(*x.shape[:2], -1) for layer, y in pairs]


def _means(x: Float[Array, "*B D"]) -> Float[Array, "*B 1"]:
    return x.mean(axis=-1, keepdims=True)


def unit_rms(
    x: Float[Array, "*B D"], eps: float = 1e-6, means: Callable[[Array], Array] = _means
) -> Float[Array, "*B D"]:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(means(x * x) + eps)


class Norm(nnx.Module):
    """RMSNorm or LayerNorm."""

    def __init__(self, config: ModelConfig, width: int = 0) -> None:
        width = width or config.width
        self.centres, self.eps = config.norm == "layer", config.norm_eps
        self.natively = config.native_kernels and width % 16 == 0
        self.scale = nnx.Param(jnp.ones(width), logical_axes=(None,))
        self.bias = zeros((width,), None) if "norm" in config.biases else nnx.data(None)

    def __call__(self, x: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        y, means = x.astype(jnp.float32), _means
        # XLA's order of summing depends on the batch's size. Narrow products magnify that rounding
        # error until a row's tokens would depend on its batch.
        if self.natively and native.available():
            means = native.standing_in_for(_means, native.means)
        y = unit_rms(y - means(y) if self.centres else y, self.eps, means)
        y *= jnp.broadcast_to(self.scale[...], y.shape)
        if self.bias is not None:
            y += jnp.broadcast_to(self.bias[...], y.shape)
        return y.astype(x.dtype)


class Mlp(nnx.Module):
    """An MLP with one hidden layer, which may be gated as in SwiGLU. `options` are `Linear`'s."""

    def __init__(
        self,
        config: ModelConfig,
        keys: Key[Array, " 3"],
        hidden: int,
        activation: str,
        gated: bool,
        gain: float,
        **options: Any,
    ) -> None:
        self.activation, width = activation, config.width
        linear: Any = functools.partial(Linear, config, **options)
        self.gate = linear(keys[0], (width, hidden), "embed", "mlp") if gated else nnx.data(None)
        self.up = linear(keys[1], (width, hidden), "embed", "mlp")
        self.down = linear(keys[2], (hidden, width), "mlp", "embed", gain=gain)

    def __call__(self, x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
        activation = ACTIVATIONS[self.activation]
        if self.gate is None:
            return self.down(activation(self.up(x)))
        gate, up = project(x, self.gate, self.up)
        return self.down(activation(gate) * up)


class SelfConditioning(nnx.Module):
    """DiffusionGemma's gated MLP over the last step's expected embedding. It maps 0 to 0."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.norm, keys = Norm(config), jax.random.split(key, 3)
        self.mlp = Mlp(config, keys, config.mlp_width, "silu", gated=True, gain=0.1, lora=False)

    def __call__(self, memory: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
        return self.mlp(self.norm(memory))


class HeadMlp(nnx.Module):
    """BERT's prediction head transform: a dense layer, an activation and a norm."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.activation = config.activation
        self.dense = Linear(config, key, (config.width, config.width), "embed", None)
        self.norm = Norm(config)

    def __call__(self, x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
        return self.norm(ACTIVATIONS[self.activation](self.dense(x)))
