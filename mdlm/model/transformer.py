"""The transformer, configurable as full-sequence, block, encoder-decoder or autoregressive."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mdlm.model import native
from mdlm.model.attention import CacheLayer
from mdlm.model.axes import batch_shards, constrain
from mdlm.model.config import ModelConfig
from mdlm.model.drafter import Drafter, Drafts, feature_layers
from mdlm.model.history import aged
from mdlm.model.int8 import QuantizedTable
from mdlm.model.layers import Layer, Specs, stack_specs
from mdlm.model.logits import Logits, chunk_length
from mdlm.model.parts import HeadMlp, Norm, SelfConditioning, normal, unit_rms, zeros
from mdlm.model.patterns import Pattern
from mdlm.model.products import products
from mdlm.model.stacks import TransposedKernel, UnstackedLayers, scan, top
from mdlm.sampling import Cache, Query


class Transformer(nnx.Module):
    """A transformer `Denoiser`. It has no time input, since the masks show how noisy a row is.

    The clean pass, `encode`, runs all layers on final tokens. A noisy (denoising) pass also starts
    from the embeddings, runs the decoder, and reads the clean pass's keys and values. The decoder
    is all the layers, the top `decoder_layers` of them, or that many separate layers.
    """

    def __init__(self, config: ModelConfig, key: PRNGKeyArray) -> None:
        self.config, self.dropout_key = config, nnx.data(None)
        vocab, width = config.vocab_size, config.width
        keys = jax.random.split(key, 6)

        def add_layers(key: PRNGKeyArray, stacks: dict[str, Specs]) -> None:
            each = jax.random.split(key, sum(map(len, stacks.values())))
            for name, specs in stacks.items():
                own, each = each[: len(specs)], each[len(specs) :]
                setattr(self, name, jax.vmap(functools.partial(Layer, config, specs))(own))

        scale = width**-0.5 if config.tied else 1.0
        self.embedding = normal(keys[0], scale, (vocab, width), None, "table")
        if config.learned_positions:
            self.positions = normal(
                keys[1], scale, (config.learned_positions, width), None, "table"
            )
        if config.embedding_norm:
            self.embedding_norm = Norm(config)
        if config.position_features:
            features = 1 + max(map(max, config.position_features))
            self.features = normal(keys[1], 1.0, (features, width), None, "table")
        add_layers(keys[2], self._encoder)
        self.norm = Norm(config)
        if config.head_mlp:
            self.head_mlp = HeadMlp(config, jax.random.fold_in(keys[3], 1))
        if not config.tied:
            self.head = normal(keys[3], 0.1 * width**-0.5, (width, vocab), "table", None)
        if "head" in config.biases:
            self.head_bias = zeros((vocab,), None)
        if config.separate_decoder:
            add_layers(keys[4], self._decoder)
        if config.self_conditioning:
            self.conditioning = SelfConditioning(config, keys[5])
        if "edit" in config.trained:
            self.edit_head = zeros((width, 2), "table", None)
        if config.causal:  # No token precedes a row's first, so no slot predicts it.
            self.first = zeros((vocab,), None)
        if config.drafter:
            self.drafter = Drafter(config, jax.random.fold_in(key, 6))

    def with_dropout(self, key: PRNGKeyArray) -> "Transformer":
        """Returns a model with the same weights that applies `config.dropout`, drawn from `key`."""
        if not self.config.dropout:
            return self
        training = jax.tree.map(lambda x: x, self)
        training.dropout_key = key
        return training

    @property
    def _encoder(self) -> dict[str, Specs]:
        return stack_specs(self.config, "layers", range(self.config.layers))

    @property
    def _decoder(self) -> dict[str, Specs]:
        """The stacks whose top `decoder_layers` a noisy pass runs."""
        first, count = self.config.layers, self.config.decoder_layers
        if not self.config.separate_decoder:
            return self._encoder
        return stack_specs(self.config, "decoder", range(first, first + count))

    @property
    def mask_id(self) -> int:
        return self.config.mask_id

    @property
    def mesh(self) -> Mesh | None:
        return self.config.mesh

    @property
    def device(self) -> Any:
        return self.config.device

    @property
    def batch_shards(self) -> int:
        return batch_shards(self.config.mesh)

    @property
    def noise(self) -> str:
        return self.config.noise

    @property
    def block_size(self) -> int:
        return self.config.block_size

    @property
    def window(self) -> int:
        return self.config.window

    @property
    def table(self) -> Float[Array, "V D"]:
        table = self.embedding.get_value()
        return table.rows if isinstance(table, QuantizedTable) else table

    @property
    def first_logits(self) -> Float[Array, " V"]:
        return self.first[...]

    @property
    def drafts(self) -> Drafts:
        table = constrain(self.mesh, self.table, None, "columns")
        return Drafts(self.drafter, functools.partial(self._looked_up, table), self._head)

    @property
    def abilities(self) -> set[str]:
        config = self.config
        optional = {
            # Both need a position's logits without the slot before it, which `shift` rules out.
            **dict.fromkeys(["shadows", "cache"], not config.shift),
            "blocks": config.block_size,
            "history": config.history,
            "self_conditioning": config.self_conditioning,
            "reordering": config.reordering,
            "drafter": config.drafter,
        }
        names = (name for name, has in optional.items() if has)
        return {"embeddings", *config.trained, *names}

    def remember(
        self, memory: Float[Array, "B L D"], tokens: Int[Array, "B L"]
    ) -> Float[Array, "B L D"]:
        config = self.config
        return aged(self.table[tokens] + memory, config.history_decay, config.history_rotation)

    def embed(self, query: Query) -> Float[Array, "B L D"]:
        config, memory = self.config, query.memory
        table = constrain(config.mesh, self.table, None, "columns")
        x = self._looked_up(table, query.tokens) if query.embeddings is None else query.embeddings
        x = x.astype(jnp.promote_types(x.dtype, config.activation_dtype))
        if memory is not None:
            memory = memory.astype(jnp.promote_types(memory.dtype, config.activation_dtype))
            x += self.conditioning(memory) if config.self_conditioning else memory
        if config.history or config.self_conditioning:
            x = unit_rms(x)
        if config.position_features:
            by_position = self.features[...][jnp.array(config.position_features)].sum(axis=1)
            x += by_position[query.positions]
        if config.learned_positions:
            x += self.positions[...].at[query.positions].get(mode="clip")
        x = self.embedding_norm(x) if config.embedding_norm else x
        return constrain(config.mesh, x.astype(config.activation_dtype), "batch")

    def _looked_up(
        self, table: Float[Array, "V D"], tokens: Int[Array, "B L"]
    ) -> Float[Array, "B L D"]:
        if table.dtype == jnp.bfloat16 and self._for_native_kernels and native.available():
            lookup = native.standing_in_for(lambda x, i: x[i].astype(jnp.float32), native.lookup)
            return lookup(table, tokens)
        return table[tokens]

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        return self.unembed(self.hidden_states(query, last))

    def edits(self, query: Query, last: int) -> Float[Array, "B W _"]:
        return self.unembed_edits(self.hidden_states(query, last))

    def deferred(self, query: Query, edits: bool = False) -> Logits:
        head = self.unembed_edits if edits else self.unembed
        return Logits(self.hidden_states(query), head, chunk_length(self.config, len(query.tokens)))

    def unembed_edits(self, x: Float[Array, "B W D"]) -> Float[Array, "B W _"]:
        moves = self.norm(x).astype(jnp.float32) @ self.edit_head[...]
        return jnp.concatenate([self.unembed(x), moves], axis=-1)

    def hidden_states(self, query: Query, last: int = 0) -> Float[Array, "B W D"]:
        config = self.config
        count = config.decoder_layers or config.layers
        if config.reordering:
            query = query._replace(deferred=query.tokens == config.mask_id)
        pattern = Pattern(query, config.block_size, config.window, clean=False)
        x, _, _ = self._run(self._decoder, count, pattern, 0 if config.shift else last)
        if config.shift:  # Slot i predicts position i + 1. A first slot keeps its own output.
            x = jnp.where(query.starts[..., None], x, jnp.roll(x, 1, axis=1))
        return x[:, -last:]

    def encode(
        self, query: Query, at: Int[Array, "B W"] | None
    ) -> tuple[Float[Array, "B W V"], Cache]:
        logits, cache = self.encode_deferred(query)
        x = logits.hidden
        return logits.head(x if at is None else jnp.take_along_axis(x, at[..., None], 1)), cache

    def encode_deferred(self, query: Query) -> tuple[Logits, Cache]:
        config = self.config
        pattern = Pattern(query, 1 if config.causal else config.block_size, config.window, True)
        noted = feature_layers(config) if config.drafter else ()
        x, entries, features = self._run(self._encoder, config.layers, pattern, noted=noted)

        def project(_: None, layer: Layer, index: Int[Array, ""]) -> tuple[None, Any]:
            return None, layer.entries(layer.attention_norm(x), query.positions, index)

        if config.separate_decoder:  # Each of its layers projects the encoder's output.
            for name, specs in self._decoder.items():
                layers, indices = getattr(self, name), jnp.arange(len(specs))
                _, entries[name] = scan(project, None, layers, indices, unroll=config.unroll)
        keys, values = ({name: pair[i] for name, pair in entries.items()} for i in range(2))
        if config.drafter:
            self.drafter.add_entries(features, query.positions, keys, values)
        cache = Cache(keys, values, jnp.where(query.present, query.positions, -1))
        return Logits(x, self.unembed, chunk_length(config, len(x))), cache

    def _run(
        self,
        stacks: dict[str, Specs],
        count: int,
        pattern: Pattern,
        last: int = 0,
        noted: tuple[int, ...] = (),
    ) -> tuple[Float[Array, "B W D"], dict[str, Any], Any]:
        """Runs the top `count` layers of `stacks`, with one scan for each stack.

        Returns the output of at least the `last` slots, each stack's keys and values, and the
        outputs [F B L D] of the `noted` layers if there are any.
        """

        def step(key: Any, below: int, carry: Any, layer: Layer, *each: Any, last: int = 0) -> Any:
            body = functools.partial(Layer.__call__, pattern=pattern, last=last, dropout_key=key)
            x, own = (jax.checkpoint(body) if config.remat else body)(layer, carry[0], *each)
            if not noted:
                return (x, None), own
            chosen = jnp.array(noted) == below + each[1]
            return (x, jnp.where(chosen[:, None, None, None], x[None], carry[1])), own

        config, cache, x, entries = self.config, pattern.query.cache, self.embed(pattern.query), {}
        carry = x, jnp.zeros((len(noted), *x.shape), x.dtype) if noted else None
        total = above = sum(map(len, stacks.values()))
        for name, specs in stacks.items():
            below, above = total - above, above - len(specs)
            if (used := min(count - above, len(specs))) > 0:
                cached = cache and self._cached(cache, name, used)
                each = top(getattr(self, name), used), cached, jnp.arange(len(specs))[-used:]
                key: Any = self.dropout_key
                key = key if key is None else jax.random.fold_in(key, 2 * above + pattern.clean)
                own, final = functools.partial(step, key, below), 0 if above else last
                carry, entries[name] = scan(own, carry, *each, unroll=config.unroll, last=final)
        return carry[0], entries, carry[1]

    def _cached(self, cache: Cache, name: str, used: int) -> Any:
        """Returns the keys and values of a stack's top `used` layers, in a form to scan."""
        axes = "layers", "batch", "heads"
        keys, values = (constrain(self.mesh, part[name], *axes) for part in cache[:2])
        if not self._for_native_kernels:
            return keys[-used:], values[-used:]
        layers = range(len(keys))[-used:]
        return UnstackedLayers(CacheLayer(keys, values, jnp.int32(i)) for i in layers)

    @property
    def _for_native_kernels(self) -> bool:
        """Whether the weights are stored for sampling on a CPU, and are wide enough to gain."""
        scale = getattr(self, next(iter(self._encoder))).mlp_norm.scale.get_value()
        return self.config.native_kernels and isinstance(scale, UnstackedLayers)

    def _head(self) -> Any:
        """Returns the kernel of the output projection, as `products` takes it."""
        config = self.config
        head = (self.embedding if config.tied else self.head).get_value()
        if not isinstance(head, Array):
            return head.head if isinstance(head, QuantizedTable) else head
        if config.tied and self._for_native_kernels:
            return TransposedKernel(head)
        if config.mesh:
            split = (None, "columns") if config.tied else ("columns", None)
            head = constrain(config.mesh, head.astype(config.activation_dtype), *split)
        return head.T if config.tied else head

    def unembed(self, x: Float[Array, "B W D"]) -> Float[Array, "B W V"]:
        config, x = self.config, self.norm(x)
        x = self.head_mlp(x) if config.head_mlp else x
        (logits,) = products(config, x.reshape(-1, x.shape[2]), [self._head()], jnp.float32)
        logits = constrain(config.mesh, logits.reshape(*x.shape[:2], -1), "batch", None, "columns")
        return logits + self.head_bias[...][None, None] if "head" in config.biases else logits
