"""Uniform-state diffusion: UDLM's bound (arXiv 2412.10193), or DiffusionGemma's cross-entropy."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.data.rows import Batch
from mdlm.model.logits import Logits
from mdlm.objectives.base import Configurable, Context
from mdlm.objectives.parts import (
    all_but,
    block_times,
    log_probs_of,
    own,
    row_uniform,
    stratified,
    target_count,
)
from mdlm.sampling.denoiser import Denoiser, abilities, table
from mdlm.sampling.rule import nth_allowed
from mdlm.sampling.rules.uniform import without_own_token

_EDGE = 1e-4  # The bound is 0/0 at t = 1.


class UniformExamples(NamedTuple):
    batch: Batch
    shown: Int[Array, "B L"]
    t: Float[Array, "B #L"]
    conditioned: Bool[Array, " B"]  # The rows that use self-conditioning, if the model has it.


def udlm_terms(
    log_probs: Float[Array, "B L V"],
    tokens: Int[Array, "B L"],
    shown: Int[Array, "B L"],
    t: Float[Array, "B #L"],
    allowed: Bool[Array, " V"],
) -> Float[Array, "B L"]:
    """Returns UDLM's bound per position: sum_v [s_v - r_v + r_v ln(r_v / s_v)] / (V alpha).

    Here r = a / a_y and s = b / b_y, with a = V alpha [v = x] + t and b = V alpha p + t. x is the
    clean token, y is the token shown, p is the prediction and alpha = 1 - t.
    """
    t = t[..., None]
    scale = allowed.sum() * (1 - t)

    def log_ratio(probs: Float[Array, "B L V"]) -> Float[Array, "B L V"]:
        logs = jnp.log(scale * probs + t)
        return logs - own(logs, shown)[..., None]

    log_r = log_ratio(jax.nn.one_hot(tokens, allowed.size))
    gap = log_ratio(jnp.exp(log_probs)) - log_r
    terms = jnp.exp(log_r) * (jnp.expm1(gap) - gap)  # This form avoids cancellation near t = 1.
    return (terms / scale).sum(axis=-1, where=allowed[None, None])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Uniform(Configurable):
    """Replaces each target by a uniformly random token with probability t, and scores them all.

    With the bound, the model learns to predict a token from the other positions only. With
    cross-entropy, it learns the posterior that also uses the position's own noisy token. A model
    with self-conditioning makes two passes.
    """

    mask_id: int
    vocab_size: int
    unused: tuple[int, ...] = ()
    min_t: float = 1e-3
    max_t: float = 1.0
    block_size: int = 0
    uniform_loss: str = "bound"
    needs_frozen: ClassVar[bool] = False

    noise: ClassVar = "uniform"
    options: ClassVar = ("model.self_conditioning",)

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        section = config.objective
        require(section.schedule == "linear", "objective.schedule", "linear, for uniform noise")
        require(section.weighted, "objective.weighted", "true, and choose by uniform_loss")

    @classmethod
    def abilities(cls, config: ConfigDict) -> set[str]:
        return {"posterior"} if config.objective.uniform_loss == "cross_entropy" else set()

    @property
    def allowed(self) -> Bool[Array, " V"]:
        return all_but((*self.unused, self.mask_id), self.vocab_size)

    def corrupt(
        self, key: PRNGKeyArray, batch: Batch, context: Context = Context()
    ) -> UniformExamples:
        keys, shape = jax.random.split(key, 4), batch.tokens.shape
        t = self.min_t + (self.max_t - self.min_t) * block_times(keys[0], shape, self.block_size)
        t = jnp.minimum(t, 1 - _EDGE)
        shown = self.scramble(batch, t, row_uniform(keys[1], shape), row_uniform(keys[2], shape))
        return UniformExamples(batch, shown, t, row_uniform(keys[3], (shape[0], 1))[:, 0] < 0.5)

    def scramble(
        self,
        batch: Batch,
        t: Float[Array, "B #L"],
        whether: Float[Array, "B L"],
        which: Float[Array, "B L"],
    ) -> Int[Array, "B L"]:
        noise = nth_allowed(self.allowed, (which * self.allowed.sum()).astype(int))
        return jnp.where(batch.targets & (whether < t), noise, batch.tokens)

    def loss(
        self, model: Denoiser, noised: UniformExamples
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        batch, shown, t, conditioned = noised
        query = batch.query(shown)

        def expected(logits: Float[Array, "B n V"]) -> Float[Array, "B n D"]:
            return jax.lax.stop_gradient(jnp.exp(log_probs_of(logits, self.allowed))) @ table(model)

        def score(
            logits: Float[Array, "B n V"], tokens: Any, shown: Any, t: Any
        ) -> Float[Array, "B n"]:
            log_probs = log_probs_of(logits, self.allowed)
            if self.uniform_loss == "bound":
                return udlm_terms(log_probs, tokens, shown, t, self.allowed)
            return -own(log_probs, tokens)

        if "self_conditioning" in abilities(model):
            first = Logits.of(model, query)
            first = first._replace(hidden=jax.lax.stop_gradient(first.hidden))
            fed = batch.targets & conditioned[:, None]
            query = query._replace(memory=first.map(expected) * fed[..., None])
        t = jnp.broadcast_to(t, shown.shape)
        terms = Logits.of(model, query).map(score, batch.tokens, shown, t)
        return jnp.where(batch.targets, terms, 0).sum(), target_count(batch)

    def bound(
        self,
        model: Denoiser,
        batch: Batch,
        keys: Key[Array, " B"],
        draw: Int[Array, ""],
        draws: int,
    ) -> Float[Array, "B L"]:
        """Returns one sample of each target's bound in nats, without self-conditioning.

        The draws spread t evenly over (0, 1).
        """

        def randomness(key: PRNGKeyArray) -> tuple[Float[Array, ""], Float[Array, "2 L"]]:
            time_key, noise_key = jax.random.split(key)
            noise = row_uniform(jax.random.fold_in(noise_key, draw), (2, batch.tokens.shape[1]))
            return stratified(jax.random.uniform(time_key), draws)[draw], noise

        t, noise = jax.vmap(randomness)(keys)
        t = jnp.clip(t, _EDGE, 1 - _EDGE)[:, None]
        shown = self.scramble(batch, t, noise[:, 0], noise[:, 1])

        def score(logits: Float[Array, "B n V"], tokens: Any, shown: Any) -> Float[Array, "B n"]:
            log_probs = log_probs_of(logits, self.allowed)
            if self.uniform_loss != "bound":
                log_probs = without_own_token(log_probs, shown, 1 - t[..., None], self.allowed)
            return udlm_terms(log_probs, tokens, shown, t, self.allowed)

        terms = Logits.of(model, batch.query(shown)).map(score, batch.tokens, shown)
        return jnp.where(batch.targets, terms, 0)
