"""A pre-norm transformer layer, and the spec that chooses its attention and its MLP."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, Key, PRNGKeyArray

from mdlm.model.attention import Cached, Entries, attend
from mdlm.model.axes import constrain
from mdlm.model.config import ModelConfig
from mdlm.model.parts import Linear, Mlp, Norm, project
from mdlm.model.patterns import Pattern
from mdlm.model.rotary import frequencies, rotate


class AttentionSpec(NamedTuple):
    heads: int
    kv_heads: int
    head_width: int
    qk_norm: bool


class MlpSpec(NamedTuple):
    width: int
    activation: str
    gated: bool


class LayerSpec(NamedTuple):
    """What one layer consists of. Only `attention` and `mlp` determine its weights."""

    attention: AttentionSpec
    mlp: MlpSpec
    rope: tuple[float, tuple[float, ...]]  # The base and the scaling.
    reach: int  # How many tokens it sees to either side. 0 is all.
    normalizes_input: bool


Specs = tuple[LayerSpec, ...]


def layer_spec(config: ModelConfig, index: int) -> LayerSpec:
    """Describes a layer. Those of a separate decoder are numbered after the others."""
    heads, local = config.heads, config.local_reach > 0 and index % config.global_every > 0
    head_width = config.head_width or config.width // heads
    return LayerSpec(
        AttentionSpec(heads, config.kv_heads or heads, head_width, config.qk_norm),
        MlpSpec(config.mlp_width, config.activation, config.gated),
        rope=(config.local_rope_base, ()) if local else (config.rope_base, config.rope_scaling),
        reach=config.local_reach * local,
        normalizes_input=index > 0 or not config.embedding_norm,
    )


def stack_specs(config: ModelConfig, name: str, indices: range) -> dict[str, Specs]:
    """Groups consecutive layers with alike weights into stacks: `name`, `name_1` and so on."""
    specs = (layer_spec(config, index) for index in indices)
    runs = itertools.groupby(specs, lambda spec: (spec.attention, spec.mlp))
    return {f"{name}_{n}" if n else name: tuple(run) for n, (_, run) in enumerate(runs)}


def _of_layer(values: Sequence[Any], index: Int[Array, ""]) -> Any:
    """Returns `values[index]` for a traced index, or a constant if all layers agree."""
    return values[0] if len({*values}) == 1 else jnp.asarray(values)[index]


class Attention(nnx.Module):
    """Grouped-query attention."""

    def __init__(self, config: ModelConfig, spec: AttentionSpec, keys: Key[Array, " 4"]) -> None:
        self.config, self.spec = config, spec
        width, gain = config.width, config.residual_gain
        q_width, kv_width = spec.head_width * spec.heads, spec.head_width * spec.kv_heads
        qkv, output = (
            functools.partial(Linear, config, bias=part in config.biases)
            for part in ("qkv", "output")
        )
        self.query = qkv(keys[0], (width, q_width), "embed", "heads")
        self.key = qkv(keys[1], (width, kv_width), "embed", "heads")
        self.value = qkv(keys[2], (width, kv_width), "embed", "heads")
        self.output = output(keys[3], (q_width, width), "heads", "embed", gain=gain)
        if spec.qk_norm:
            self.query_norm, self.key_norm = (Norm(config, spec.head_width) for _ in range(2))

    def _heads(self, h: Float[Array, "B L D"], *layers: Linear) -> list[Float[Array, "B L _ K"]]:
        split = (x.reshape(*h.shape[:2], -1, self.spec.head_width) for x in project(h, *layers))
        return [constrain(self.config.mesh, x, "batch", None, "heads") for x in split]

    def entries(
        self, h: Float[Array, "B L D"], positions: Int[Array, "B L"], turns: Array | None
    ) -> Entries:
        keys, values = self._heads(h, self.key, self.value)
        return self._entries(keys, values, positions, turns)

    def _entries(
        self,
        keys: Float[Array, "B L G K"],
        values: Float[Array, "B L G K"],
        positions: Int[Array, "B L"],
        turns: Array | None,
    ) -> Entries:
        keys = rotate(self.key_norm(keys) if self.spec.qk_norm else keys, positions, turns)
        return keys.swapaxes(1, 2), values.swapaxes(1, 2)

    def __call__(
        self,
        h: Float[Array, "B L D"],
        cached: Cached,
        pattern: Pattern,
        turns: Array | None,
        last: int,
    ) -> tuple[Float[Array, "B W D"], Entries]:
        positions, config = pattern.query.positions, self.config
        q, keys, values = self._heads(h, self.query, self.key, self.value)
        own = self._entries(keys, values, positions, turns)
        q = rotate(self.query_norm(q) if self.spec.qk_norm else q, positions, turns)
        sampling = config.native_kernels and not isinstance(self.query.kernel.get_value(), Array)
        mixed = attend(q, own, cached, pattern, config, sampling).reshape(*h.shape[:2], -1)
        return self.output(mixed[:, -last:]), own


class Layer(nnx.Module):
    """One layer of a stack. The layers share a structure for `scan`, so `index` picks the spec."""

    def __init__(self, config: ModelConfig, specs: Specs, key: PRNGKeyArray) -> None:
        self.config, self.specs, keys = config, specs, jax.random.split(key, 7)
        self.attention_norm, self.mlp_norm = Norm(config), Norm(config)
        self.attention = Attention(config, specs[0].attention, keys[:4])
        options: Any = {"gain": config.residual_gain, "bias": "mlp" in config.biases}
        self.mlp = Mlp(config, keys[4:], *specs[0].mlp, **options)

    def _turns(self, index: Int[Array, ""]) -> Array | None:
        """Returns the layer's RoPE frequencies, or None if the model learns its positions."""
        width = self.specs[0].attention.head_width
        turns = _of_layer([frequencies(width, *spec.rope) for spec in self.specs], index)
        return None if self.config.learned_positions else jnp.asarray(turns, jnp.float32)

    def entries(
        self, h: Float[Array, "B L D"], positions: Int[Array, "B L"], index: Int[Array, ""]
    ) -> Entries:
        """Returns the keys and values of states that are already normalised."""
        return self.attention.entries(h, positions, self._turns(index))

    def __call__(
        self,
        x: Float[Array, "B L D"],
        cached: Cached,
        index: Int[Array, ""],
        pattern: Pattern,
        last: int = 0,
        dropout_key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "B W D"], Entries]:
        """Returns the output of the `last` slots (0 for all), and all slots' keys and values."""

        def dropped(y: Float[Array, "B W D"], branch: int) -> Float[Array, "B W D"]:
            if dropout_key is None:
                return y
            key, keep = jax.random.fold_in(dropout_key, 2 * index + branch), 1 - self.config.dropout
            return jnp.where(jax.random.bernoulli(key, keep, y.shape), y / keep, 0)

        h, specs = self.attention_norm(x), self.specs
        if not all(spec.normalizes_input for spec in specs):
            h = jnp.where(_of_layer([spec.normalizes_input for spec in specs], index), h, x)
        if self.config.local_reach:
            reach = _of_layer([spec.reach or 2**30 for spec in specs], index)
            pattern = pattern._replace(reach=jnp.asarray(reach))
        mixed, own = self.attention(h, cached, pattern, self._turns(index), last)
        x = x[:, -last:] + dropped(mixed, 0)
        x += dropped(self.mlp(self.mlp_norm(x)), 1)
        return constrain(self.config.mesh, x, "batch"), own
