"""A pre-norm transformer layer with grouped-query attention and an MLP."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mdlm.model.attention import Entries, attend
from mdlm.model.axes import constrain
from mdlm.model.config import ModelConfig
from mdlm.model.parts import ACTIVATIONS, Linear, Norm
from mdlm.model.patterns import Pattern
from mdlm.model.rotary import frequencies, rotate


class Layer(nnx.Module):
    """A transformer layer. All share one structure for `scan`; `index` selects any differences."""

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.config = config
        width, mlp_width, biases = config.width, config.mlp_width, config.biases
        self.head_width = config.head_width or width // config.heads
        q_width = self.head_width * config.heads
        kv_width = self.head_width * (config.kv_heads or config.heads)
        gain = (2 * config.layers) ** -0.5  # Keeps the residual stream's scale at any depth.
        keys = jax.random.split(key, 7)
        qkv, output, mlp = (
            functools.partial(Linear, bias=part in biases, lora=config)
            for part in ("qkv", "output", "mlp")
        )
        self.attention_norm = Norm(config)
        self.query = qkv(keys[0], (width, q_width), "embed", "heads")
        self.key = qkv(keys[1], (width, kv_width), "embed", "heads")
        self.value = qkv(keys[2], (width, kv_width), "embed", "heads")
        self.output = output(keys[3], (q_width, width), "heads", "embed", gain=gain)
        if config.qk_norm:
            self.query_norm, self.key_norm = (Norm(config, self.head_width) for _ in range(2))
        self.mlp_norm = Norm(config)
        if config.gated:
            self.gate = mlp(keys[4], (width, mlp_width), "embed", "mlp")
        self.up = mlp(keys[5], (width, mlp_width), "embed", "mlp")
        self.down = mlp(keys[6], (mlp_width, width), "mlp", "embed", gain=gain)

    def _local(self, index: Int[Array, ""]) -> Bool[Array, ""]:
        return index % self.config.global_every > 0

    def _heads(self, projection: Linear, h: Float[Array, "B L D"]) -> Float[Array, "B L H K"]:
        x = projection(h).reshape(*h.shape[:2], -1, self.head_width)
        return constrain(self.config.mesh, x, "batch", None, "heads")

    def _placed(
        self, x: Float[Array, "B L H K"], positions: Int[Array, "B L"], index: Int[Array, ""]
    ) -> Float[Array, "B L H K"]:
        config, width = self.config, self.head_width
        if config.learned_positions:
            return x
        turns = frequencies(width, config.rope_base, config.rope_scaling)
        if config.local_reach:
            turns = jnp.where(self._local(index), frequencies(width, config.local_rope_base), turns)
        return rotate(x, positions, turns)

    def entries(
        self, h: Float[Array, "B L D"], positions: Int[Array, "B L"], index: Int[Array, ""]
    ) -> Entries:
        keys = self._heads(self.key, h)
        keys = self._placed(self.key_norm(keys) if self.config.qk_norm else keys, positions, index)
        return keys.swapaxes(1, 2), self._heads(self.value, h).swapaxes(1, 2)

    def __call__(
        self,
        x: Float[Array, "B L D"],
        cached: Entries | None,
        index: Int[Array, ""],
        pattern: Pattern,
        last: int = 0,
    ) -> tuple[Float[Array, "B W D"], Entries]:
        """Returns the output of the `last` slots (0 for all), and all slots' keys and values."""
        config, h, positions = self.config, self.attention_norm(x), pattern.query.positions
        if config.embedding_norm:  # The embedding norm replaces the first layer's norm.
            h = jnp.where(index == 0, x, h)
        if config.local_reach:
            pattern = pattern._replace(
                reach=jnp.where(self._local(index), config.local_reach, 2**30)
            )
        own = self.entries(h, positions, index)
        q = self._heads(self.query, h)
        q = self._placed(self.query_norm(q) if config.qk_norm else q, positions, index)
        mixed = attend(q, own, cached, pattern, config).reshape(*x.shape[:2], -1)
        x = x[:, -last:] + self.output(mixed[:, -last:])
        h, activation = self.mlp_norm(x), ACTIVATIONS[config.activation]
        x += self.down(
            activation(self.gate(h)) * self.up(h) if config.gated else activation(self.up(h))
        )
        return constrain(config.mesh, x, "batch"), own
