"""Turns a batch into rollouts, for the objectives that learn from decoding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from mdlm.data.files import Record
from mdlm.data.rows import Batch
from mdlm.data.sources import Source
from mdlm.decoding import banned_tokens
from mdlm.objectives.choose import teachers_block
from mdlm.objectives.grpo import advantages
from mdlm.objectives.rollouts import Rollouts, roll_out
from mdlm.objectives.trajectory import InBlocks
from mdlm.rounds import Rounds
from mdlm.samplers import resolve_sampler
from mdlm.sampling import Sampler, Stops
from mdlm.scorers import Scorer, checked_score
from mdlm.training.run_folder import Run
from mdlm.training.step import Trainer, TrainState


def measures(config: ConfigDict) -> tuple[str, ...]:
    """What is logged of the rollouts."""
    if config.objective.name == "grpo":
        return "reward", "equal_groups"
    return ("reward",) if config.rollout.only_right else ()


def rollout_sampler(config: ConfigDict, step: int) -> Sampler | None:
    """The sampler that writes this step's rollouts, if the objective learns from any."""
    recipe, section = config.sampler.to_dict(), config.rollout
    name, rounds = config.objective.name, Rounds.of(config)
    if rounds and config.objective.teacher_steps:
        steps = rounds.steps(step) * config.objective.teacher_steps
        ancestral = recipe["name"] == "ancestral"
        return None if ancestral else resolve_sampler(None, recipe, {"steps": steps})
    settings = {"steps": section.steps, "temperature": section.temperature}
    if name in ("grpo", "progressive"):
        return resolve_sampler(section.sampler, recipe, settings)
    if name != "trajectory":
        return None
    stack = section.sampler.split("+")
    if size := teachers_block(config):
        stack.append(InBlocks(span=size))
    return resolve_sampler(
        stack, recipe, settings | {"temperature": section.temperature * (step % 2)}
    )


class Practice:
    """The teacher writes the rollouts of distillation, and the model its own for GRPO."""

    def __init__(self, run: Run, source: Source, scorer: Scorer | None) -> None:
        self._config, self._tokenizer = run.config, run.tokenizer
        self._example: Callable[[int], Record] = source.example
        self._scorer, self._own = scorer, run.config.objective.name == "grpo"
        self._group = run.config.rollout.group if self._own else 1
        self._continues = run.config.data.kind != "sudoku"
        self._roll_out = jax.jit(self._rollouts, static_argnums=0)

    def __call__(
        self,
        trainer: Trainer,
        state: TrainState,
        step: int,
        rows: Int[np.ndarray, " B"],
        batch: Batch,
    ) -> tuple[Batch | Rollouts, dict[str, float]]:
        """What `step` trains on, and what was measured on it. `rows` number the examples."""
        sampler = rollout_sampler(self._config, step)
        if sampler is None:
            return batch, {}
        rollouts = self._roll_out(trainer, state, sampler, batch)
        if not self._own and not self._config.rollout.only_right:
            return rollouts, {}
        rewards = self._rewards(rollouts, rows, step)
        if not self._own:
            return rollouts.only(rewards[:, 0] >= 1), {"reward": float(rewards.mean())}
        advantage = advantages(rewards)
        measured = rewards.mean(), (~advantage.any(axis=1)).mean()
        rollouts = rollouts._replace(advantage=jnp.asarray(advantage, jnp.float32))
        return rollouts, dict(zip(measures(self._config), map(float, measured), strict=True))

    def _rollouts(
        self, trainer: Trainer, state: TrainState, sampler: Sampler, batch: Batch
    ) -> Rollouts:
        tokenizer, own = self._tokenizer, self._own
        model = trainer.model_with(state, state.params) if own else trainer.frozen_model(state)
        stops = Stops.build(tokenizer.size, tokenizer.stops)
        banned = jnp.asarray(banned_tokens(tokenizer, self._continues))
        groups = jax.tree.map(lambda x: jnp.repeat(x, self._group, axis=0), batch)
        key = jax.random.fold_in(trainer.key(state.step + 1), 2**31 - 1)
        rollouts = roll_out(model, sampler, groups, key, stops, banned)
        return rollouts._replace(real=batch, log_probs=None) if own else rollouts

    def _rewards(
        self, rollouts: Rollouts, rows: Int[np.ndarray, " B"], step: int
    ) -> Float[np.ndarray, "B G"]:
        assert self._scorer is not None
        tokenizer, examples = self._tokenizer, map(self._example, rows.tolist())
        groups: Any = (
            x.reshape(len(rows), self._group, -1)
            for x in jax.device_get((rollouts.tokens, rollouts.order < 0, rollouts.kept))
        )
        rewards = []
        for example, *group in zip(examples, *groups, strict=True):
            example = example._replace(where=f"step {step}, {example.where}")
            for tokens, given, kept in zip(*group, strict=True):
                answer = (
                    tokens[kept & ~np.isin(tokens, tokenizer.stops)] if self._continues else tokens
                )
                text = tokenizer.decode(answer.tolist(), tokens[given & self._continues].tolist())
                rewards.append(checked_score(self._scorer, example, text) or 0.0)
        return np.reshape(rewards, (len(rows), self._group))
