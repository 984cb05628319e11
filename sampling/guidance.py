"""Rules that change a model's logits: classifier-free guidance, a classifier, and a bias."""

import dataclasses
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from .cache import Cache
from .denoiser import (
    CachingDenoiser,
    Denoiser,
    EditingDenoiser,
    NextTokenDenoiser,
    Query,
    Wrapper,
    hidden_states,
    table,
    unembed,
)
from .rule import Prediction, Row, Rule
from .settings import setting


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Guided(Wrapper):
    """A denoiser with classifier-free guidance, which runs both branches in one call."""

    scale: Float[ArrayLike, ""]
    instead: Int[ArrayLike, "B P"]

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        return self.unembed(self.hidden_states(query, last))

    def hidden_states(self, query: Query, last: int) -> Float[Array, "B W 2 *D"]:
        branch = jax.vmap(lambda each: hidden_states(self.denoiser, each, last), out_axes=2)
        return branch(self._branches(query))

    def unembed(self, hidden: Float[Array, "B W 2 *D"]) -> Float[Array, "B W V"]:
        return self._mixed(jax.vmap(lambda each: unembed(self.denoiser, each), in_axes=2)(hidden))

    def unembed_edits(self, hidden: Float[Array, "B W 2 *D"]) -> Float[Array, "B W _"]:
        head = cast(EditingDenoiser, self.denoiser).unembed_edits
        return self._mixed(jax.vmap(head, in_axes=2)(hidden))

    def encode(self, query: Query, at: Any) -> tuple[Float[Array, "B W V"], Cache]:
        logits, cache = jax.vmap(
            lambda each: cast(CachingDenoiser, self.denoiser).encode(each, at)
        )(self._branches(query))
        return self._mixed(logits), cache.merged()

    def _mixed(self, logits: Float[Array, "2 B W V"]) -> Float[Array, "B W V"]:
        return logits[0] + self.scale * (logits[0] - logits[1])

    def _branches(self, query: Query) -> Any:
        shown = jnp.take_along_axis(
            jnp.asarray(self.instead), query.positions, axis=1, mode="fill", fill_value=-1
        )
        own, swapped = query._replace(cache=None), shown >= 0
        other = own._replace(tokens=jnp.where(swapped, shown, own.tokens))
        if own.embeddings is not None:
            plain = table(self.denoiser)[other.tokens]
            other = other._replace(embeddings=jnp.where(swapped[..., None], plain, own.embeddings))
        if own.memory is not None:  # The memory would leak the prompt.
            other = other._replace(memory=own.memory * ~swapped[..., None])
        both = jax.tree.map(lambda *x: jnp.stack(x), own, other)
        return both._replace(cache=query.cache and query.cache.unmerged(2))


class Guidance(Rule):
    """Classifier-free guidance: the logits are z = z_u + (1 + scale)(z_c - z_u).

    z_c is conditioned on the prompt, and z_u sees the tokens `instead` in its place. `instead` is
    indexed by row and position, and is -1 where both branches see the same token.
    """

    noise: ClassVar = None
    calls: ClassVar = 2
    other_loops = "causal", "streaming", "editing"
    block_span = 1

    scale: float = setting(1.0, low=0)
    instead: Any = setting(())

    def wrap(self, denoiser: Denoiser) -> Guided:
        return Guided(denoiser, self.scale, self.instead)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Biased(Wrapper):
    bias: Float[ArrayLike, " V"]

    def __call__(self, query: Query, last: int) -> Float[Array, "B W V"]:
        return self.unembed(self.hidden_states(query, last))

    def hidden_states(self, query: Query, last: int) -> Float[Array, "B W *D"]:
        return hidden_states(self.denoiser, query, last)

    def unembed(self, hidden: Float[Array, "B W *D"]) -> Float[Array, "B W V"]:
        return unembed(self.denoiser, hidden) + jnp.reshape(self.bias, (1, 1, -1))

    def unembed_edits(self, hidden: Float[Array, "B W *D"]) -> Float[Array, "B W _"]:
        logits = cast(EditingDenoiser, self.denoiser).unembed_edits(hidden)
        return logits + jnp.pad(self.bias, (0, 2))[None, None]

    def encode(self, query: Query, at: Any) -> tuple[Float[Array, "B W V"], Cache]:
        logits, cache = cast(CachingDenoiser, self.denoiser).encode(query, at)
        return logits + jnp.reshape(self.bias, (1, 1, -1)), cache

    @property
    def first_logits(self) -> Float[Array, " V"]:
        return cast(NextTokenDenoiser, self.denoiser).first_logits + self.bias


class Bias(Rule):
    """Adds a number to each token's logit."""

    noise: ClassVar = None
    other_loops = "causal", "streaming", "editing"
    block_span = 1

    bias: Any = setting(())

    def wrap(self, denoiser: Denoiser) -> Biased:
        return Biased(denoiser, self.bias)


class Classifier(Rule):
    """Classifier guidance, which adds scale * d reward / dx to the logits.

    To first order, this samples from p exp(scale * reward). x [P, V] is the whole row: one-hot at
    tokens, the predicted distribution at the window's masks, and 0 elsewhere.
    """

    scale: float = setting(1.0)
    reward: Any = setting((), static=True)

    def steer(self, row: Row, prediction: Prediction) -> Float[Array, "W V"]:
        size, masks = row.banned.size, (row.tokens == row.mask_id)[:, None]
        window = jnp.where(masks, prediction.probs, jax.nn.one_hot(row.tokens, size))
        x = jax.nn.one_hot(jnp.where(row.whole == row.mask_id, -1, row.whole), size)
        x = x.at[jnp.where(row.editable, row.places, len(x))].set(window, mode="drop")
        slope = jax.grad(self.reward)(x).at[row.places].get(mode="clip")
        return prediction.logits + self.scale * jnp.where(jnp.isfinite(slope), slope, 0)
