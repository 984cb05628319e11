"""A run's trainer, and its functions compiled for a mesh."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from mdlm.model.params import param_partitions
from mdlm.objectives.choose import make_objective
from mdlm.parallel.mesh import make_mesh
from mdlm.rounds import Rounds
from mdlm.run_folder import Run, model_config
from mdlm.training.optimizer import make_optimizer
from mdlm.training.practice import measures
from mdlm.training.step import Trainer, TrainState


def training_mesh(config: ConfigDict, devices: Sequence[Any] = ()) -> Mesh:
    rows = config.train.batch_size, config.train.accumulation
    return make_mesh(config.mesh.to_dict(), config.model.to_dict(), rows, devices)


def make_trainer(run: Run, step: int = 1, mesh: Mesh | None = None) -> Trainer:
    """After the first round of distillation, the teacher is a former student."""
    config, rounds = run.config, Rounds.of(run.config)
    promoted = rounds and rounds.number(step) > 1
    frozen = config if promoted else run.frozen_config or config
    return Trainer(
        model=run.model_config.on(mesh),
        frozen=model_config(frozen, run.tokenizer).on(mesh),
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

        def sharding(path: tuple[Any, ...], _: Any) -> NamedSharding:
            """A leaf under a weight's name lies as that weight does."""
            return NamedSharding(
                mesh, partitions.get(getattr(path[-1], "key", ""), PartitionSpec())
            )

        self.trainer = trainer
        self.shardings = jax.tree.map_with_path(sharding, jax.eval_shape(trainer.init))
        self.init = jax.jit(trainer.init, out_shardings=self.shardings)
        self.step = jax.jit(trainer.step, out_shardings=(self.shardings, None), donate_argnums=0)
        self.empty_averages = jax.jit(trainer.empty_averages, out_shardings=self.shardings.averages)

    def abstract_state(self) -> TrainState:
        return self.init.eval_shape()
