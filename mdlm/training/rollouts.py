"""Generates rollouts from a batch, for the objectives that train on sampled outputs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict

from mdlm.checkpoints.run_folder import Run
from mdlm.data.files import Record
from mdlm.data.rows import Batch
from mdlm.inference.decoding import banned_tokens
from mdlm.inference.samplers import resolve_sampler
from mdlm.inference.scorers import checked_score
from mdlm.model.axes import constrain
from mdlm.objectives.choose import objective_class
from mdlm.objectives.grpo import advantages
from mdlm.objectives.rollouts import Rollouts, roll_out
from mdlm.parallel.placement import HostShard, by_rows
from mdlm.sampling import Sampler, Stops
from mdlm.tasks import Scorer, Source, task_of
from mdlm.training.step import Trainer, TrainState

TrainBatch = tuple[Batch | Rollouts, dict[str, Any]]  # A step's training data, and per-row metrics.


def measures(config: ConfigDict) -> tuple[str, ...]:
    """Returns the names of the rollout metrics to log."""
    if objective_class(config).rewarded:
        return "reward", "equal_groups"
    return ("reward",) if config.rollout.only_right else ()


def rollout_sampler(config: ConfigDict, step: int) -> Sampler | None:
    """Returns the sampler for this step's rollouts, or None if the objective uses none."""
    if (wanted := objective_class(config).rollout_sampler(config, step)) is None:
        return None
    return resolve_sampler(wanted.stack, config.sampler.to_dict(), wanted.settings)


@jax.jit(static_argnames=("trainer", "group"))
def _rollouts(
    trainer: Trainer,
    group: int,
    state: TrainState,
    sampler: Sampler,
    batch: Batch,
    stops: Stops,
    banned: Bool[Array, " V"],
) -> Rollouts:
    """Samples `group` rollouts per row from the model, or one from the teacher if `group` is 1."""
    own = group > 1
    model = trainer.model_with(state, state.params) if own else trainer.frozen_model(state)
    assert model is not None
    groups = jax.tree.map(lambda x: jnp.repeat(x, group, axis=0), batch)
    key = jax.random.fold_in(trainer.key(state.step + 1), 2**31 - 1)
    rollouts = roll_out(model, sampler, groups, key, stops, banned, predictions=not own)._replace(
        real=batch
    )
    return jax.tree.map(lambda x: constrain(trainer.model.mesh, x, "batch"), rollouts)


def _group(config: ConfigDict) -> int:
    return config.rollout.group if objective_class(config).rewarded else 1


def _stops_and_bans(run: Run) -> tuple[Stops, Bool[Array, " V"]]:
    tokenizer, continues = run.tokenizer, not task_of(run.config).fills_blanks
    banned = jnp.asarray(banned_tokens(tokenizer, continues))
    return Stops.build(tokenizer.size, tokenizer.stops), banned


def abstract_train_batch(
    run: Run, trainer: Trainer, state: TrainState, batch: Batch, mesh: Mesh
) -> tuple[TrainBatch, list[Any]]:
    """Returns the shapes of `RolloutCollector`'s output, and the lowered programs that it runs."""
    if (sampler := rollout_sampler(run.config, step=1)) is None:
        return (batch, {}), []
    group, rows = _group(run.config), len(batch.tokens)
    lowered = _rollouts.lower(trainer, group, state, sampler, batch, *_stops_and_bans(run))
    advantage = jax.ShapeDtypeStruct((rows, group), jnp.float32) if group > 1 else None
    measured = dict.fromkeys(measures(run.config), jax.ShapeDtypeStruct((rows,), jnp.float32))
    train_batch = lowered.out_info._replace(advantage=advantage), measured
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_rows(mesh)), train_batch
    )
    return placed, [lowered]


class RolloutCollector:
    """Samples and scores rollouts. Each host scores only its own rows, given by `share`."""

    def __init__(self, run: Run, source: Source, scorer: Scorer | None, share: HostShard) -> None:
        self._config, self._tokenizer, self._share = run.config, run.tokenizer, share
        self._example: Callable[[int], Record] = source.example
        self._scorer, self._group, self._rules = scorer, _group(run.config), _stops_and_bans(run)
        self._continues = not task_of(run.config).fills_blanks

    def __call__(
        self,
        trainer: Trainer,
        state: TrainState,
        step: int,
        rows: Int[np.ndarray, " n"],
        batch: Batch,
    ) -> TrainBatch:
        """Returns the step's training data. `rows` has the indices of this host's examples."""
        sampler = rollout_sampler(self._config, step)
        if sampler is None:
            return batch, {}
        rollouts = _rollouts(trainer, self._group, state, sampler, batch, *self._rules)
        if not measures(self._config):
            return rollouts, {}
        rewards, put = self._rewards(rollouts, rows, step), self._share.put
        measured = {"reward": rewards.mean(axis=1, dtype=np.float32)}
        if self._group == 1:
            return rollouts.only(put(rewards[:, 0] >= 1)), put(measured)
        advantage = advantages(rewards).astype(np.float32)
        measured["equal_groups"] = (~advantage.any(axis=1)).astype(np.float32)
        return rollouts._replace(advantage=put(advantage)), put(measured)

    def _rewards(
        self, rollouts: Rollouts, rows: Int[np.ndarray, " n"], step: int
    ) -> Float[np.ndarray, "n G"]:
        assert self._scorer is not None
        tokenizer, examples = self._tokenizer, map(self._example, rows.tolist())
        groups: Any = (
            self._share.get(x).reshape(len(rows), self._group, -1)
            for x in (rollouts.tokens, rollouts.order, rollouts.kept)
        )
        rewards = []
        for example, *group in zip(examples, *groups, strict=True):
            example = example._replace(where=f"step {step}, {example.where}")
            for tokens, order, kept in zip(*group, strict=True):
                answer = (
                    tokens[kept & ~np.isin(tokens, tokenizer.stops)] if self._continues else tokens
                )
                text = tokenizer.decode(
                    answer.tolist(), tokens[(order < 0) & self._continues].tolist()
                )
                rewards.append(checked_score(self._scorer, example, text) or 0.0)
        return np.reshape(rewards, (len(rows), self._group))
