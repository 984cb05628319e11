"""The training state, and the one step that advances it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from clu import metrics
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mdlm.data.rows import Batch
from mdlm.model.axes import constrain
from mdlm.model.config import ModelConfig
from mdlm.model.params import Params, init_params, with_params
from mdlm.objectives import Objective


class TrainState(NamedTuple):
    step: Int[Array, ""]  # Updates so far.
    params: Params
    ema: Params  # Empty if no average is kept.
    frozen: Params  # The starting weights, if the objective needs them.
    optimizer: Any
    averages: dict[str, metrics.Average]  # Since the last log line.


def empty_averages() -> dict[str, metrics.Average]:
    return {name: metrics.Average.empty() for name in ("loss", "grad_norm")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    """Pure functions of the state, for the loop to compile."""

    model: ModelConfig
    objective: Objective
    optimizer: optax.GradientTransformation
    accumulation: int
    ema_decay: float
    seed: int

    def _key(self, step: Int[Array, ""] | int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self.seed), step)

    def init(self, params: Params | None = None) -> TrainState:
        """Weights that `params` lacks start at random."""
        params = init_params(self.model, self._key(0)) | (params or {})
        return TrainState(
            step=jnp.int32(0),
            params=params,
            ema=params if self.ema_decay else {},
            frozen=params if self.objective.needs_frozen else {},
            optimizer=self.optimizer.init(params),
            averages=empty_averages(),
        )

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Float[Array, ""]]:
        """The next state, and the loss, which is NaN unless the new weights are finite too."""
        step = state.step + 1
        frozen = with_params(self.model, state.frozen) if state.frozen else None
        noised = self.objective.corrupt(self._key(step), batch, frozen)
        loss, grads = self.gradient(state.params, noised)
        updates, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        # The decay warms up, or a short run's average would be mostly its random start.
        decay = jnp.minimum(self.ema_decay, step / (step + 9))
        ema = {name: decay * old + (1 - decay) * params[name] for name, old in state.ema.items()}
        values = {"loss": loss, "grad_norm": optax.tree.norm(grads)}
        averages = {
            name: average.merge(metrics.Average.from_model_output(values[name]))
            for name, average in state.averages.items()
        }
        finite = jnp.isfinite(values["grad_norm"] + optax.tree.norm(params))
        state = TrainState(step, params, ema, state.frozen, optimizer, averages)
        return state, jnp.where(finite, loss, jnp.nan)

    def gradient(self, params: Params, noised: Any) -> tuple[Float[Array, ""], Params]:
        """Sums over the micro-batches and divides once, so the split does not change the result."""

        def split(x: Array) -> Array:  # Strided, so that every row stays on its device.
            x = x.reshape(-1, self.accumulation, *x.shape[1:]).swapaxes(0, 1)
            return constrain(x, None, "batch")

        def add(sums: Any, rows: Any) -> tuple[Any, None]:
            terms = jax.value_and_grad(
                lambda params: self.objective.loss(with_params(self.model, params), rows),
                has_aux=True,
            )(params)
            return optax.tree.add(sums, terms), None

        zeros = (jnp.float32(0), jnp.float32(0)), optax.tree.zeros_like(params)
        ((total, count), grads), _ = jax.lax.scan(add, zeros, jax.tree.map(split, noised))
        scale = 1 / jnp.maximum(count, 1)
        return total * scale, optax.tree.scale(scale, grads)
