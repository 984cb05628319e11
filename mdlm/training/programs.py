"""A run's trainer, and its functions compiled for a mesh."""

import jax
from jax.sharding import Mesh

from mdlm.model.params import param_partitions
from mdlm.objectives.choose import make_objective
from mdlm.rounds import Rounds
from mdlm.training.mesh import shard_like_params
from mdlm.training.optimizer import make_optimizer
from mdlm.training.practice import measures
from mdlm.training.run_folder import Run, model_config
from mdlm.training.step import Trainer


def make_trainer(run: Run, step: int = 1) -> Trainer:
    """After the first round of distillation, the teacher is a former student."""
    config, rounds = run.config, Rounds.of(run.config)
    promoted = rounds and rounds.number(step) > 1
    frozen = config if promoted else run.frozen_config or config
    return Trainer(
        model=run.model_config,
        frozen=model_config(frozen, run.tokenizer),
        objective=make_objective(config, run.tokenizer),
        optimizer=make_optimizer(config),
        updates=config.rollout.updates,
        accumulation=config.train.accumulation,
        ema_decay=config.optimizer.ema,
        seed=config.seed,
        measures=measures(config),
    )


class Programs:
    """A trainer's functions, compiled for the mesh."""

    def __init__(self, trainer: Trainer, mesh: Mesh) -> None:
        partitions = param_partitions(trainer.model) | param_partitions(trainer.frozen)
        self.trainer = trainer
        self.shardings = shard_like_params(jax.eval_shape(trainer.init), partitions, mesh)
        self.init = jax.jit(trainer.init, out_shardings=self.shardings)
        self.step = jax.jit(trainer.step, out_shardings=(self.shardings, None), donate_argnums=0)
