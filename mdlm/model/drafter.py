"""A diffusion drafter for a frozen autoregressive target, after DFlash and DSpark.

A block of slots holds the lead, which is the last final token, and masks. It attends to itself, and
to the target's hidden states before the lead. The drafter uses the target's embeddings and head.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mdlm.model.config import DrafterConfig, ModelConfig
from mdlm.model.layers import Layer, layer_spec
from mdlm.model.parts import Linear, Norm, normal, unit_rms
from mdlm.model.patterns import Pattern
from mdlm.model.products import products
from mdlm.model.stacks import scan
from mdlm.sampling import Query
from mdlm.sampling.ngrams import LONGEST_MATCH, Match

REDUCED_HEAD = "drafter.head.kernel"  # The columns of the target's head for a reduced vocabulary.


def feature_layers(config: ModelConfig) -> tuple[int, ...]:
    """Returns the target's layers whose outputs the drafter reads."""
    assert config.drafter is not None
    return config.drafter.features or ((config.layers - 1) // 2, config.layers - 1)


def reduced_vocabulary(config: ModelConfig) -> Int[np.ndarray, " C"] | None:
    """Returns the tokens that the drafter predicts, or None if it predicts all."""
    assert config.drafter is not None
    size, chosen = config.drafter.vocab_size, config.drafter.vocabulary
    # Before training has chosen them, as in a dry run, only their number matters.
    ids = chosen or range(size if size < config.vocab_size else 0)
    return np.array(ids, np.int32) if ids else None


def _shape(target: ModelConfig, own: DrafterConfig) -> ModelConfig:
    """Describes the drafter's layers, which are Qwen3's at the target's width."""
    names = "heads", "kv_heads", "head_width", "mlp_width", "rope_base"
    fields: Any = {name: getattr(own, name) or getattr(target, name) for name in names}
    fields |= {"norm": "rms", "activation": "silu", "gated": True, "qk_norm": True, "biases": ()}
    fields |= {"learned_positions": 0, "local_reach": 0, "embedding_norm": False, "drafter": None}
    return dataclasses.replace(target, layers=own.layers, **fields)


class Drafter(nnx.Module):
    """The drafter's weights."""

    def __init__(self, target: ModelConfig, key: PRNGKeyArray) -> None:
        own = target.drafter
        assert own is not None
        self.target, self.own, self.config = target, own, (config := _shape(target, own))
        keys, width, ids = jax.random.split(key, 8), config.width, reduced_vocabulary(target)
        size = config.vocab_size if ids is None else len(ids)
        make = functools.partial(Layer, config, (layer_spec(config, 0),) * own.layers)
        self.layers = jax.vmap(make)(jax.random.split(keys[0], own.layers))
        fused = len(feature_layers(target)) * width
        self.fuse = Linear(config, keys[1], (fused, width), None, "embed")
        self.feature_norm, self.norm = Norm(config), Norm(config)
        self.slots = normal(keys[2], 0.5, (own.slots, width), None, None)
        if own.feature_input:
            self.input = Linear(config, keys[3], (2 * width, width), None, "embed")
        if ids is not None:
            self.head = Linear(config, keys[4], (width, size), "embed", None)
        if rank := own.markov_rank:  # A last row stands for all tokens outside the vocabulary.
            self.markov_in = normal(keys[5], 1.0, (size + (ids is not None), rank), None, None)
            self.markov_out = Linear(config, keys[6], (rank, size), None, None, gain=0.0)
        if own.lookup:
            self.bonus = Linear(
                config, keys[7], (width, 2 * LONGEST_MATCH), "embed", None, gain=0.0
            )

    def add_entries(
        self,
        features: Float[Array, "F B L D"],
        positions: Int[Array, "B L"],
        keys: dict[str, Any],
        values: dict[str, Any],
    ) -> None:
        """Adds what the drafter reads of these tokens to the target's new keys and values."""
        fused = self.feature_norm(self.fuse(jnp.concatenate([*features], axis=-1)))

        def project(_: None, layer: Layer, index: Int[Array, ""]) -> tuple[None, Any]:
            return None, layer.entries(fused, positions, index)

        keys["drafter"], values["drafter"] = self.through_layers(project, None)[1]
        if self.own.feature_input:
            keys["features"] = fused[None, :, None]

    def through_layers(self, step: Callable[..., Any], carry: Any, *each: Any) -> tuple[Any, Any]:
        return scan(step, carry, self.layers, *each, jnp.arange(self.own.layers), unroll=True)


class Drafts(NamedTuple):
    """A drafter with the parts of its target that it uses. `sampling.denoiser` has the protocol."""

    drafter: Drafter
    embed: Callable[[Int[Array, "B L"]], Float[Array, "B L D"]]
    whole_head: Callable[[], Any]  # Returns the kernel of the target's head.

    @property
    def length(self) -> int:
        return self.drafter.own.slots - (not self.drafter.own.shift)

    def hidden_states(self, leads: Query, first: Any = 0) -> Float[Array, "B L n D"]:
        """The blocks do not see each other, nor the cache before the positions `first`."""
        cache = leads.cache
        assert cache is not None
        drafter, own, config = self.drafter, self.drafter.own, self.drafter.config
        lead = self.embed(leads.tokens).astype(config.activation_dtype)
        x = drafter.slots[...].astype(lead.dtype)[None, None]
        x += jnp.pad(lead[:, :, None], [(0, 0), (0, 0), (0, own.slots - 1), (0, 0)])
        if own.feature_input:
            before = jnp.where(leads.positions > first, leads.positions - 1, -1)
            parts = cache.at(cache.keys["features"], before), unit_rms(lead).astype(lead.dtype)
            x += drafter.input(jnp.concatenate(parts, axis=-1))[:, :, None]
        start = jnp.maximum(leads.positions - own.window, first)
        start, end = (each.repeat(own.slots, axis=1) for each in (start, leads.positions))
        positions = end + (jnp.arange(end.shape[1]) % own.slots)[None]
        query = Query(jnp.zeros_like(end), positions, jnp.ones_like(end, bool), cache=cache)
        pattern = Pattern(query, 0, own.window, clean=False, context=(start, end))
        # Guidance stacks its unconditional branch's layers after these.
        cached = tuple(part["drafter"][: own.layers] for part in cache[:2])
        step = functools.partial(_layer_output, pattern)
        y, _ = drafter.through_layers(step, x.reshape(len(x), -1, config.width), cached)
        return drafter.norm(y).reshape(x.shape)[:, :, -self.length :]

    def unembed(self, hidden: Float[Array, "B L k D"]) -> Float[Array, "B L k _"]:
        drafter, reduced = self.drafter, reduced_vocabulary(self.drafter.target) is not None
        kernel = drafter.head.kernel.get_value() if reduced else self.whole_head()
        rows = hidden.reshape(-1, hidden.shape[3])
        return products(drafter.config, rows, [kernel], jnp.float32)[0].reshape(
            *hidden.shape[:3], -1
        )

    def predict(
        self,
        hidden: Float[Array, "B L k D"],
        unembedded: Float[Array, "B L k _"],
        previous: Int[Array, "B L"],
        match: Match,
    ) -> tuple[Int[Array, "B L C"], Float[Array, "B L k C"]]:
        """The candidates are the drafter's vocabulary, and the looked-up token if it is outside."""
        drafter, logits, size = self.drafter, unembedded, unembedded.shape[3]
        target, ids = drafter.target, reduced_vocabulary(drafter.target)
        index = np.full(target.vocab_size, size, np.int32)
        index[own_ids := np.arange(size, dtype=np.int32) if ids is None else ids] = np.arange(size)
        candidates = jnp.broadcast_to(own_ids, (*previous.shape, size))
        if drafter.own.markov_rank:
            code = drafter.markov_in[...][jnp.asarray(index)[previous]]
            logits += drafter.markov_out(code.astype(hidden.dtype))[:, :, None]
        if not drafter.own.lookup:
            return candidates, logits
        # The looked-up token gains a nat for each matched token, and a learned amount.
        place, found = jnp.asarray(index)[match.token], match.length > 0
        outside = found & (place == size)
        kind = jax.nn.one_hot(match.length - 1 + LONGEST_MATCH * outside, 2 * LONGEST_MATCH)
        learned = drafter.bonus(hidden.reshape(len(hidden), -1, hidden.shape[3]))
        bonus = (learned.reshape(*hidden.shape[:3], -1) * kind[:, :, None]).sum(-1, keepdims=True)
        bonus += match.length[..., None, None]
        logits += jnp.where((place[..., None] == np.arange(size)[None, None])[:, :, None], bonus, 0)
        affinity = (hidden * self.embed(match.token)[:, :, None]).sum(-1, keepdims=True)
        extra = jnp.where(outside[..., None, None], affinity + bonus, -1e30)
        token = jnp.where(outside, match.token, target.mask_id)[..., None]
        return jnp.concatenate([candidates, token], -1), jnp.concatenate([logits, extra], -1)


def _layer_output(
    pattern: Pattern, x: Array, layer: Layer, cached: Any, index: Any
) -> tuple[Array, None]:
    return layer(x, cached, index, pattern=pattern)[0], None
