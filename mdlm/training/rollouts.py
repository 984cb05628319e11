"""Generates rollouts from a batch, for the objectives that train on sampled outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from mdlm.checkpoints.run_folder import Run
from mdlm.data.files import Record
from mdlm.data.rows import Batch
from mdlm.data.tokenizers import Tokenizer
from mdlm.inference.decoding import banned_tokens
from mdlm.inference.samplers import resolve_sampler
from mdlm.inference.scorers import checked_score
from mdlm.model.axes import constrain
from mdlm.objectives.base import Configurable
from mdlm.objectives.choose import objective_class
from mdlm.objectives.grpo import advantages
from mdlm.objectives.rollouts import Rollouts, roll_out
from mdlm.parallel.placement import HostShard, by_rows
from mdlm.sampling import Denoiser, Sampler, Stops
from mdlm.tasks import Scorer, Source, built_in_task
from mdlm.training.step import Trainer, TrainState

TrainBatch = tuple[Batch | Rollouts, dict[str, Any]]  # A step's training data, and per-row metrics.


def measures(config: ConfigDict) -> tuple[str, ...]:
    """Returns the names of the rollout metrics to log."""
    if objective_class(config).rewarded:
        return "reward", "equal_groups"
    return ("reward",) if config.rollout.only_right else ()


class RolloutWriter(NamedTuple):
    """Generates a group of rollouts for each row of a batch, and reads them as text."""

    config: ConfigDict
    tokenizer: Tokenizer
    objective: type[Configurable]
    group: int
    continues: bool

    @classmethod
    def of(cls, config: ConfigDict, tokenizer: Tokenizer) -> "RolloutWriter":
        objective, continues = objective_class(config), not built_in_task(config).fills_blanks
        group = config.rollout.group if objective.rewarded else 1
        return cls(config, tokenizer, objective, group, continues)

    def sampler(self, step: int) -> Sampler | None:
        """Returns the sampler for this step's rollouts, or None if the objective uses none."""
        if (wanted := self.objective.rollout_sampler(self.config, step)) is None:
            return None
        return resolve_sampler(wanted.stack, self.config.sampler.to_dict(), wanted.settings)

    def write(self, model: Denoiser, sampler: Sampler, batch: Batch, key: PRNGKeyArray) -> Rollouts:
        groups = jax.tree.map(lambda x: jnp.repeat(x, self.group, axis=0), batch)
        stops = Stops.build(self.tokenizer.size, self.tokenizer.stops)
        banned = jnp.asarray(banned_tokens(self.tokenizer, self.continues))
        rollouts = roll_out(model, sampler, groups, key, stops, banned, not self.objective.rewarded)
        return rollouts._replace(real=batch)

    def program(self) -> Any:
        """Returns a jitted function that writes a step's rollouts, by the model or its teacher."""

        def write(trainer: Trainer, state: TrainState, sampler: Sampler, batch: Batch) -> Rollouts:
            own = self.objective.rewarded
            model = trainer.model_with(state, state.params) if own else trainer.frozen_model(state)
            assert model is not None
            key = jax.random.fold_in(trainer.key(state.step + 1), 2**31 - 1)
            rollouts = self.write(model, sampler, batch, key)
            return jax.tree.map(lambda x: constrain(trainer.model.mesh, x, "batch"), rollouts)

        return jax.jit(write, static_argnames="trainer")

    def texts(
        self,
        tokens: Int[np.ndarray, " L"],
        order: Int[np.ndarray, " L"],
        kept: Bool[np.ndarray, " L"],
    ) -> tuple[str, str]:
        """Returns the prompt and the answer of one rollout."""
        decode, given = self.tokenizer.decode, tokens[order < 0].tolist()
        if self.continues:
            return decode(given), decode(
                tokens[kept & ~np.isin(tokens, self.tokenizer.stops)], given
            )
        cells = (decode([x]) if step < 0 else "." for x, step in zip(tokens, order, strict=True))
        return "".join(cells), decode(tokens)


def abstract_train_batch(
    run: Run, trainer: Trainer, state: TrainState, batch: Batch, mesh: Mesh
) -> tuple[TrainBatch, list[Any]]:
    """Returns the shapes of `RolloutCollector`'s output, and the lowered programs that it runs."""
    writer = RolloutWriter.of(run.config, run.tokenizer)
    if (sampler := writer.sampler(step=1)) is None:
        return (batch, {}), []
    group, rows = writer.group, len(batch.tokens)
    lowered = writer.program().lower(trainer, state, sampler, batch)
    advantage = jax.ShapeDtypeStruct((rows, group), jnp.float32) if group > 1 else None
    measured = dict.fromkeys(trainer.measures, jax.ShapeDtypeStruct((rows,), jnp.float32))
    train_batch = lowered.out_info._replace(advantage=advantage), measured
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_rows(mesh)), train_batch
    )
    return placed, [lowered]


class RolloutCollector:
    """Samples and scores rollouts. Each host scores only its own rows, given by `share`."""

    def __init__(self, run: Run, source: Source, scorer: Scorer | None, share: HostShard) -> None:
        self._writer, self._scorer = RolloutWriter.of(run.config, run.tokenizer), scorer
        self._example: Callable[[int], Record] = source.example
        self._write, self._share = self._writer.program(), share

    def __call__(
        self,
        trainer: Trainer,
        state: TrainState,
        step: int,
        rows: Int[np.ndarray, " n"],
        batch: Batch,
    ) -> TrainBatch:
        """Returns the step's training data. `rows` has the indices of this host's examples."""
        if (sampler := self._writer.sampler(step)) is None:
            return batch, {}
        rollouts = self._write(trainer, state, sampler, batch)
        if not trainer.measures:
            return rollouts, {}
        rewards, put = self._rewards(rollouts, rows, step), self._share.put
        measured = {"reward": rewards.mean(axis=1, dtype=np.float32)}
        if self._writer.group == 1:
            return rollouts.only(put(rewards[:, 0] >= 1)), put(measured)
        advantage = advantages(rewards).astype(np.float32)
        measured["equal_groups"] = (~advantage.any(axis=1)).astype(np.float32)
        return rollouts._replace(advantage=put(advantage)), put(measured)

    def _rewards(
        self, rollouts: Rollouts, rows: Int[np.ndarray, " n"], step: int
    ) -> Float[np.ndarray, "n G"]:
        assert self._scorer is not None
        groups: Any = (
            self._share.get(x).reshape(len(rows), self._writer.group, -1)
            for x in (rollouts.tokens, rollouts.order, rollouts.kept)
        )
        rewards = []
        for example, *group in zip(map(self._example, rows.tolist()), *groups, strict=True):
            example = example._replace(where=f"step {step}, {example.where}")
            for _, text in map(self._writer.texts, *group):
                rewards.append(checked_score(self._scorer, example, text) or 0.0)
        return np.reshape(rewards, (len(rows), -1))
