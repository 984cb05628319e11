"""A pre-norm transformer with RoPE, RMSNorm, grouped-query attention and a gated MLP."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mdlm.model.attention import attend, rotate
from mdlm.model.axes import constrain
from mdlm.model.history import aged
from mdlm.sampling.denoiser import Query


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The `model` section that `configs/base.py` explains, and what the rest of a run implies."""

    vocab_size: int
    mask_id: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    rope_base: float
    position_features: tuple[tuple[int, ...], ...]
    dtype: str
    remat: bool
    unroll: bool
    history: bool = False
    history_decay: float = 0.8
    history_rotation: bool = True
    reflective: bool = False  # From the objective.


def compute_dtype(dtype: str) -> str:
    if dtype != "auto":
        return dtype
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def _normal(key: PRNGKeyArray, std: float, shape: tuple[int, int], *axes: str | None) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(key, shape), logical_axes=axes)


class Linear(nnx.Module):
    """Keeps float32 weights and computes in the type of its input."""

    def __init__(
        self, key: PRNGKeyArray, shape: tuple[int, int], *axes: str, gain: float = 1.0
    ) -> None:
        self.kernel = _normal(key, gain * shape[0] ** -0.5, shape, *axes)

    def __call__(self, x: Float[Array, "B L I"]) -> Float[Array, "B L O"]:
        rows = x.reshape(-1, x.shape[-1])  # A plain matrix product has the faster CPU gradient.
        return (rows @ self.kernel[...].astype(x.dtype)).reshape(*x.shape[:2], -1)


def _unit_rms(x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


class RMSNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width), logical_axes=(None,))

    def __call__(self, x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
        return (_unit_rms(x) * self.scale[...][None, None]).astype(x.dtype)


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

    def __call__(self, x: Float[Array, "B L D"], query: Query) -> Float[Array, "B L D"]:
        h = self.attention_norm(x)
        q, k, v = (
            project(h).reshape(*x.shape[:2], -1, self.head_width)
            for project in (self.query, self.key, self.value)
        )
        q, k = (rotate(y, query.positions, self.rope_base) for y in (q, k))
        x += self.output(attend(q, k, v, query.attention_mask()).reshape(x.shape))
        h = self.mlp_norm(x)
        x += self.down(jax.nn.silu(self.gate(h)) * self.up(h))
        return constrain(x, "batch", None, None)


class Transformer(nnx.Module):
    """A `Denoiser`. It has no time input: the masks show how noisy a row is."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.config = config
        vocab, width = config.vocab_size, config.width
        keys = jax.random.split(key, 4)
        self.embedding = _normal(keys[0], 1.0, (vocab, width), "vocab", "embed")
        if config.position_features:
            features = 1 + max(map(max, config.position_features))
            self.features = _normal(keys[1], 1.0, (features, width), None, "embed")
        layer_keys = jax.random.split(keys[2], config.layers)
        self.layers = jax.vmap(lambda key: Layer(config, key))(layer_keys)
        self.norm = RMSNorm(width)
        self.head = _normal(keys[3], 0.1 * width**-0.5, (width, vocab), "embed", "vocab")

    @property
    def mask_id(self) -> int:
        return self.config.mask_id

    @property
    def table(self) -> Float[Array, "V D"]:
        return self.embedding[...]

    @property
    def abilities(self) -> set[str]:
        trained = {"history": self.config.history, "reflect": self.config.reflective}
        return {"embeddings", "shadows", *(name for name, has in trained.items() if has)}

    def remember(
        self, memory: Float[Array, "B L D"], tokens: Int[Array, "B L"]
    ) -> Float[Array, "B L D"]:
        config = self.config
        return aged(self.table[tokens] + memory, config.history_decay, config.history_rotation)

    def embed(self, query: Query) -> Float[Array, "B L D"]:
        x = self.table[query.tokens] if query.embeddings is None else query.embeddings
        if self.config.history:
            x = _unit_rms(x if query.memory is None else x + query.memory)
        return x

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        config = self.config
        x = self.embed(query)
        if config.position_features:
            by_position = self.features[...][jnp.array(config.position_features)].sum(axis=1)
            x += by_position[query.positions]
        x = constrain(x.astype(compute_dtype(config.dtype)), "batch", None, None)

        def layer_step(x: Float[Array, "B L D"], layer: Layer) -> tuple[Array, None]:
            return layer(x, query), None

        body = jax.checkpoint(layer_step) if config.remat else layer_step
        x, _ = jax.lax.scan(body, x, self.layers, unroll=config.unroll)
        x = self.norm(x[:, -last:])
        return jnp.matmul(x, self.head[...].astype(x.dtype), preferred_element_type=jnp.float32)
