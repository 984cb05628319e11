"""Rows that the real sampler has written, and what the objectives that learn from them share."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mdlm.data.rows import Batch
from mdlm.objectives import Context, Objective
from mdlm.objectives.block import clean_pass
from mdlm.objectives.parts import log_probs_of, row_uniform
from mdlm.sampling import Canvas, Sampler, Stops
from mdlm.sampling.loop import recorded

NEVER = 2**30
_FLOOR = -50.0  # Of a log-probability, so that a divergence stays finite at a banned token.


class Rollouts(NamedTuple):
    real: Batch  # The rows that gave the prompts, once each.
    tokens: Int[Array, "B L"]
    order: Int[Array, "B L"]  # The step that wrote each: -1 if given, and NEVER beyond a stop.
    kept: Bool[Array, "B L"]  # What was written up to and including the first stop.
    log_probs: Float[Array, "B L V"] | None  # Each position's prediction on that step.
    advantage: Float[Array, "P G"] | None = None  # Of each prompt's group of rows.

    @property
    def written(self) -> Bool[Array, "B L"]:
        return (self.order >= 0) & (self.order < NEVER)

    def only(self, rows: Bool[Array, " B"]) -> "Rollouts":
        """The other rows count as given, so nothing is learnt from them."""
        return self._replace(order=jnp.where(rows[:, None], self.order, -1))


def roll_out(
    model: Any,
    sampler: Sampler,
    batch: Batch,
    key: PRNGKeyArray,
    stops: Stops,
    banned: Bool[Array, " V"],
) -> Rollouts:
    """Writes the targets anew. It may fill the padding too, which would give their length away."""
    editable = jnp.asarray(batch.targets | ~batch.present)
    tokens = jnp.where(editable, model.mask_id, batch.tokens)
    canvas = Canvas(tokens, jnp.ones_like(editable), editable)
    keys = jax.random.split(key, len(tokens))
    decoded, record = recorded(model, sampler, canvas, keys, stops, banned, predictions=True)
    if record.hidden is not None:
        allowed = ~banned.at[model.mask_id].set(True)
        log_probs = log_probs_of(model.unembed(record.hidden), allowed)
        record = record._replace(log_probs=jnp.where(record.step[..., None] < 0, 0, log_probs))
    order = jnp.where(editable & (record.step < 0), NEVER, record.step)
    return Rollouts(batch, decoded.tokens, order, decoded.kept, record.log_probs)


def whole(tokens: Int[Array, "B L"]) -> Any:
    """Rollouts as a `Batch`. They have no padding."""
    everywhere: Any = jnp.ones(tokens.shape, bool)
    return Batch(tokens, everywhere, everywhere)  # type: ignore[arg-type]


def predict(model: Any, shown: Int[Array, "B L"], earlier: Batch) -> Float[Array, "B L V"]:
    """Log-probabilities. A block sees itself as `shown`, and those before it as `earlier`."""
    logits = clean_pass(model, earlier).denoiser(earlier.query(shown), shown.shape[1])
    return log_probs_of(logits, jnp.arange(logits.shape[-1]) != model.mask_id)


def divergence(log_p: Float[Array, "B L V"], log_q: Float[Array, "B L V"]) -> Float[Array, "B L"]:
    """KL(p || q)."""
    log_p, log_q = jnp.maximum(log_p, _FLOOR), jnp.maximum(log_q, _FLOOR)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1)


def mean_over(positions: Bool[Array, "B *L"]) -> Float[Array, "B *L"]:
    """Weights for a loss that counts rows, and means the batch's mean over `positions`."""
    return positions * len(positions) / jnp.maximum(positions.sum(), 1)


def by_rows(terms: Float[Array, "B *L"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    return terms.sum(), jnp.float32(len(terms))


def phases(
    key: PRNGKeyArray, shape: tuple[int, ...], update: Int[ArrayLike, ""], updates: int
) -> Float[Array, "B n"]:
    """Uniform in [0, 1). Over a rollout's updates, each entry visits all of the range."""
    turn = (jnp.indices(shape).sum(axis=0) + update) % updates
    return jnp.minimum((turn + row_uniform(key, shape)) / updates, 1 - 1e-6)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithData:
    """An objective that counts rows, plus `weight` times the ordinary loss on the real rows."""

    objective: Objective
    ordinary: Objective
    weight: float

    @property
    def needs_frozen(self) -> bool:
        return self.objective.needs_frozen

    def corrupt(
        self, key: PRNGKeyArray, batch: Batch | Rollouts, context: Context = Context()
    ) -> tuple[Any, Any, Float[Array, " B"]]:
        own_key, real_key = jax.random.split(key)
        real = batch.real if isinstance(batch, Rollouts) else batch
        rows = len(real.tokens)
        scale = jnp.full(rows, self.weight * rows / jnp.maximum(jnp.sum(real.targets), 1))
        own = self.objective.corrupt(own_key, batch, context)
        return own, self.ordinary.corrupt(real_key, real), scale

    def loss(
        self, model: Any, noised: tuple[Any, Any, Float[Array, " B"]]
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        own, real, scale = noised
        total, rows = self.objective.loss(model, own)
        return total + scale[0] * self.ordinary.loss(model, real)[0], rows
