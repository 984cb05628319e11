"""Rows that the real sampler has written, and what the objectives that learn from them share."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.core.errors import InputError
from mdlm.data.rows import Batch
from mdlm.model.logits import Logits, chunk_length
from mdlm.objectives import Configurable, Context, Objective, RolloutSampler, Shared
from mdlm.objectives.block import clean_pass
from mdlm.objectives.parts import log_probs_of, row_uniform
from mdlm.sampling import Canvas, Sampler, Stops
from mdlm.sampling.denoiser import splits
from mdlm.sampling.loop import recorded

NEVER = 2**30
_FLOOR = -50.0  # Of a log-probability, so that a divergence stays finite at a banned token.


class Targets(NamedTuple):
    """A teacher's distribution at each position, stored as the hidden state that gives it.

    The log-probabilities themselves are stored only if no hidden state gives them, as when a
    sampling rule has altered them. There is then no `teacher`.
    """

    values: Float[Array, "B L _"]
    teacher: Shared | None = None
    sampled: Bool[Array, "B L"] | None = None  # Where the sampler predicted, without `banned`.
    banned: Bool[Array, "B V"] | None = None

    @classmethod
    def of(cls, teacher: Any, predicted: Logits) -> "Targets":
        """From what `predict` gives for the teacher."""
        return cls(predicted.hidden, Shared(teacher)) if splits(teacher) else cls(predicted.whole())

    def updated(self, positions: Bool[Array, "B L"], predicted: Logits) -> "Targets":
        """With another of the teacher's predictions at these positions."""
        values = predicted.hidden if self.teacher else predicted.whole()
        return self._replace(
            values=jnp.where(positions[..., None], values, self.values),
            sampled=None if self.sampled is None else self.sampled & ~positions,
        )

    def log_probs(self) -> Logits:
        """Computed a chunk of positions at a time."""
        if self.teacher is None:
            return Logits(self.values, lambda log_probs: log_probs)
        teacher = self.teacher.value

        def head(parts: tuple[Array, Array | None]) -> Float[Array, "B n V"]:
            hidden, sampled = parts
            logits = teacher.unembed(hidden)
            if sampled is not None and self.banned is not None:
                logits = jnp.where(sampled[..., None] & self.banned[:, None], -jnp.inf, logits)
            return _without_mask(logits, teacher.mask_id)

        chunk = chunk_length(teacher.config, len(self.values))
        return Logits((self.values, self.sampled), head, chunk)


class FromDecoding(Configurable):
    """An objective that teaches a trained model to decode better."""

    options: ClassVar[tuple[str, ...]] = ("objective.data_weight",)
    post_trains: ClassVar = True
    decodes: ClassVar = True

    @classmethod
    def check(cls, config: ConfigDict, require: Require) -> None:
        require(config.init or config.teacher, "init", "the run folder of the model to post-train")

    @classmethod
    def rollout_sampler(cls, config: ConfigDict, step: int) -> RolloutSampler | None:
        section = config.rollout
        settings = {"steps": section.steps, "temperature": section.temperature}
        return RolloutSampler(section.sampler, settings)


class Distillation(FromDecoding):
    options: ClassVar = (*FromDecoding.options, "teacher")
    distils: ClassVar = True

    @classmethod
    def check_teacher(cls, config: ConfigDict, teacher: ConfigDict, name: str) -> None:
        if config.data.length > teacher.data.length:
            raise InputError(
                f"the teacher {name} has a length of {teacher.data.length}; "
                "set --config.data.length to no more"
            )


class Rollouts(NamedTuple):
    real: Batch  # The rows that gave the prompts, once each.
    tokens: Int[Array, "B L"]
    order: Int[Array, "B L"]  # The step that wrote each: -1 if given, and NEVER beyond a stop.
    kept: Bool[Array, "B L"]  # What was written up to and including the first stop.
    predictions: Targets | None  # Each position's on that step. It is without the teacher.
    advantage: Float[Array, "P G"] | None = None  # Of each prompt's group of rows.

    @property
    def written(self) -> Bool[Array, "B L"]:
        return (self.order >= 0) & (self.order < NEVER)

    def targets(self, teacher: Any) -> Targets:
        """The predictions, given the teacher that wrote these rows."""
        assert self.predictions is not None
        hidden = self.predictions.sampled is not None
        return self.predictions._replace(teacher=Shared(teacher) if hidden else None)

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
    predictions: bool = True,
) -> Rollouts:
    """Writes the targets anew. It may fill the padding too, which would give their length away."""
    editable = jnp.asarray(batch.targets | ~batch.present)
    tokens = jnp.where(editable, model.mask_id, batch.tokens)
    canvas = Canvas(tokens, jnp.ones_like(editable), editable)
    keys = jax.random.split(key, len(tokens))
    decoded, record = recorded(model, sampler, canvas, keys, stops, banned, predictions)
    order = jnp.where(editable & (record.step < 0), NEVER, record.step)
    targets = None if record.log_probs is None else Targets(record.log_probs)
    if record.hidden is not None:
        by_row = jnp.broadcast_to(banned, (len(tokens), banned.size))
        targets = Targets(record.hidden, None, jnp.ones_like(editable), by_row)
    return Rollouts(batch, decoded.tokens, order, decoded.kept, targets)


def whole(tokens: Int[Array, "B L"]) -> Any:
    """Rollouts as a `Batch`. They have no padding."""
    everywhere: Any = jnp.ones(tokens.shape, bool)
    return Batch(tokens, everywhere, everywhere)  # type: ignore[arg-type]


def predict(model: Any, shown: Int[Array, "B L"], earlier: Batch) -> Logits:
    """Log-probabilities. A block sees itself as `shown`, and those before it as `earlier`."""
    logits = Logits.of(clean_pass(model, earlier).denoiser, earlier.query(shown))
    return logits._replace(head=lambda hidden: _without_mask(logits.head(hidden), model.mask_id))


def _without_mask(logits: Float[Array, "B L V"], mask_id: int) -> Float[Array, "B L V"]:
    return log_probs_of(logits, jnp.arange(logits.shape[-1]) != mask_id)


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
