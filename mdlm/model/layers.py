"""A pre-norm layer with RoPE, RMSNorm, grouped-query attention and a gated MLP."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mdlm.model.attention import Keys, attend, rotate
from mdlm.model.axes import constrain
from mdlm.model.config import ModelConfig
from mdlm.model.patterns import Pattern

Entries = tuple[Float[Array, "B G _ K"], Float[Array, "B G _ K"]]  # One layer's keys and values.


def normal(key: PRNGKeyArray, std: float, shape: tuple[int, int], *axes: str | None) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(key, shape), logical_axes=axes)


class Linear(nnx.Module):
    """Keeps float32 weights and computes in the type of its input."""

    def __init__(
        self, key: PRNGKeyArray, shape: tuple[int, int], *axes: str, gain: float = 1.0
    ) -> None:
        self.kernel = normal(key, gain * shape[0] ** -0.5, shape, *axes)

    def __call__(self, x: Float[Array, "B L I"]) -> Float[Array, "B L O"]:
        rows = x.reshape(-1, x.shape[-1])  # A plain matrix product has the faster CPU gradient.
        return (rows @ self.kernel[...].astype(x.dtype)).reshape(*x.shape[:2], -1)


def unit_rms(x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


class RMSNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width), logical_axes=(None,))

    def __call__(self, x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
        return (unit_rms(x) * self.scale[...][None, None]).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        width, mlp_width = config.width, config.mlp_width
        self.head_width = width // config.heads
        self.rope_base = config.rope_base
        kv_width = self.head_width * (config.kv_heads or config.heads)
        gain = (2 * config.layers) ** -0.5  # Keeps the residual stream's scale at any depth.
        keys = jax.random.split(key, 7)
        self.attention_norm = RMSNorm(width)
        self.query = Linear(keys[0], (width, width), "embed", "heads")
        self.key = Linear(keys[1], (width, kv_width), "embed", "heads")
        self.value = Linear(keys[2], (width, kv_width), "embed", "heads")
        self.output = Linear(keys[3], (width, width), "heads", "embed", gain=gain)
        self.mlp_norm = RMSNorm(width)
        self.gate = Linear(keys[4], (width, mlp_width), "embed", "mlp")
        self.up = Linear(keys[5], (width, mlp_width), "embed", "mlp")
        self.down = Linear(keys[6], (mlp_width, width), "mlp", "embed", gain=gain)

    def _heads(self, projection: Linear, h: Float[Array, "B L D"]) -> Float[Array, "B L H K"]:
        return projection(h).reshape(*h.shape[:2], -1, self.head_width)

    def entries(self, h: Float[Array, "B L D"], positions: Int[Array, "B L"]) -> Entries:
        keys = rotate(self._heads(self.key, h), positions, self.rope_base)
        return keys.swapaxes(1, 2), self._heads(self.value, h).swapaxes(1, 2)

    def __call__(
        self, x: Float[Array, "B L D"], pattern: Pattern, cached: Entries | None
    ) -> tuple[Float[Array, "B L D"], Entries]:
        h, positions = self.attention_norm(x), pattern.query.positions
        own = self.entries(h, positions)
        parts = [Keys(*own, pattern.own())]
        if cached:
            parts.append(Keys(*cached, pattern.cached()))
        q = rotate(self._heads(self.query, h), positions, self.rope_base)
        x += self.output(attend(q, parts).reshape(x.shape))
        h = self.mlp_norm(x)
        x += self.down(jax.nn.silu(self.gate(h)) * self.up(h))
        return constrain(x, "batch", None, None), own


class SelfConditioning(nnx.Module):
    """DiffusionGemma's gated MLP over the last step's expected embedding. It maps 0 to 0."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        width, mlp_width, keys = config.width, config.mlp_width, jax.random.split(key, 3)
        self.norm = RMSNorm(width)
        self.gate = Linear(keys[0], (width, mlp_width), "embed", "mlp")
        self.up = Linear(keys[1], (width, mlp_width), "embed", "mlp")
        self.down = Linear(keys[2], (mlp_width, width), "mlp", "embed", gain=0.1)

    def __call__(self, memory: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
        h = self.norm(memory)
        return self.down(jax.nn.silu(self.gate(h)) * self.up(h))
