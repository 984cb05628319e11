"""Builds a run's `Trainer`, and compiles its functions for a mesh."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from mdlm.checkpoints.run_folder import Run, model_config
from mdlm.model.params import Params, param_partitions
from mdlm.objectives.choose import make_objective, rounds_of
from mdlm.parallel.mesh import make_mesh
from mdlm.training.inherit import shares_base
from mdlm.training.optimizer import make_optimizer
from mdlm.training.rollouts import measures
from mdlm.training.step import Trainer, TrainState


def training_mesh(config: ConfigDict, devices: Sequence[Any] = ()) -> Mesh:
    rows = config.train.batch_size, config.train.accumulation
    return make_mesh(config.mesh.to_dict(), config.model.to_dict(), rows, devices)


def make_trainer(run: Run, step: int = 1, mesh: Mesh | None = None) -> Trainer:
    """Builds the trainer for `step`. After distillation's first round, a past student teaches."""
    config, rounds = run.config, rounds_of(run.config)
    frozen = run.in_precision(model_config(run.frozen_config or config, run.tokenizer).on(mesh))
    if shares_base(config):  # Any adapters that the parent had are merged into the base.
        frozen = dataclasses.replace(frozen, lora_rank=0)
    trainer = Trainer(
        model=run.in_precision(run.model_config.on(mesh)),
        frozen=frozen,
        objective=make_objective(config, run.tokenizer),
        optimizer=make_optimizer(config),
        updates=config.rollout.updates,
        accumulation=config.train.accumulation,
        ema_decay=config.optimizer.ema,
        seed=config.seed,
        measures=measures(config),
        shares_base=shares_base(config),
    )
    return trainer.promoted() if rounds and rounds.number(step) > 1 else trainer


class Programs:
    """A trainer's functions, compiled for the mesh.

    A program never outputs weights that it does not change, since that could copy them.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh) -> None:
        partitions = param_partitions(trainer.model) | param_partitions(trainer.frozen)

        def placed(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            """Gives a leaf the sharding of the weight whose name it is stored under."""
            partition = partitions.get(getattr(path[-1], "key", ""), PartitionSpec())
            return x.update(sharding=NamedSharding(mesh, partition))

        def step(changing: TrainState, base: Params, frozen: Params, *inputs: Any) -> Any:
            state, loss = trainer.step(changing._replace(base=base, frozen=frozen), *inputs)
            return _changing(state), loss

        self.trainer = trainer
        self._abstract = jax.tree.map_with_path(placed, jax.eval_shape(trainer.init))
        self.shardings = jax.tree.map(lambda x: x.sharding, self._abstract)
        self._step = jax.jit(
            step, out_shardings=(_changing(self.shardings), None), donate_argnums=0
        )
        self.empty_averages = jax.jit(trainer.empty_averages, out_shardings=self.shardings.averages)

    def abstract_state(self) -> TrainState:
        return self._abstract

    def init(self, params: Params | None = None, frozen: Params | None = None) -> TrainState:
        """Returns the initial state. Weights that are not given are initialized randomly.

        The state takes ownership of the given arrays, and removes them from their dictionaries.
        """
        wanted = self._abstract
        given: dict[str, Params] = {
            "frozen": _take(frozen or {}, wanted.frozen, copy=True),  # May alias `params`.
            "base": _take(params or {}, wanted.base),
            "params": _take(params or {}, wanted.params),
        }
        state = self._initializer(given)(given["params"])
        return state._replace(**{part: getattr(state, part) | x for part, x in given.items()})

    def step(self, state: TrainState, *inputs: Any) -> tuple[TrainState, Float[Array, ""]]:
        """Runs `Trainer.step`, and donates the buffers of the parts of `state` that change."""
        changed, loss = self._step(_changing(state), state.base, state.frozen, *inputs)
        return changed._replace(base=state.base, frozen=state.frozen), loss

    def promote(self, state: TrainState) -> TrainState:
        """Replaces the teacher with the student's averaged weights. LoRA's base isn't copied."""
        return state._replace(frozen=_take(state.averaged, self._abstract.frozen, copy=True))

    def lower_init(self, loaded: bool) -> jax.stages.Lowered:
        """Lowers the program that `init` runs when it is given all the weights, or none."""
        parts = "params", "base", "frozen"
        given: dict[str, Any] = {
            part: getattr(self._abstract, part) if loaded else {} for part in parts
        }
        return self._initializer(given).lower(given["params"])

    def lower_step(self, *inputs: Any) -> jax.stages.Lowered:
        state = self._abstract
        return self._step.lower(_changing(state), state.base, state.frozen, *inputs)

    def _initializer(self, given: Mapping[str, Mapping[str, Any]]) -> Any:
        """Returns a jitted function from the given trainable weights to the rest of the state."""
        names = {part: set(weights) for part, weights in given.items()}

        def missing(state: TrainState) -> TrainState:
            parts: dict[str, Any] = {
                part: {name: x for name, x in getattr(state, part).items() if name not in known}
                for part, known in names.items()
            }
            return state._replace(**parts)

        def init(params: Params) -> TrainState:
            return missing(self.trainer.init(params))

        return jax.jit(init, out_shardings=missing(self.shardings))


def _changing(state: TrainState) -> TrainState:
    return state._replace(base={}, frozen={})


def _take(source: Params, wanted: Mapping[str, jax.ShapeDtypeStruct], copy: bool = False) -> Params:
    """Moves weights out of `source` one at a time, so that casting never holds a model twice."""

    def converted(x: Array, like: jax.ShapeDtypeStruct) -> Array:
        return jax.device_put(x.astype(like.dtype, copy=copy), like.sharding).block_until_ready()

    return {name: converted(source.pop(name), x) for name, x in wanted.items() if name in source}
