"""The training state and the training step."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from clu import metrics
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mdlm.model import lora
from mdlm.model.axes import constrain
from mdlm.model.config import ModelConfig
from mdlm.model.params import Params, abstract_params, init_params, with_params
from mdlm.model.transformer import Transformer
from mdlm.objectives.base import Context, Objective, Shared


class TrainState(NamedTuple):
    step: Int[Array, ""]  # Steps so far.
    params: Params  # The trainable weights.
    base: Params  # With LoRA or a drafter, the weights that do not train.
    ema: Params  # The moving average of `params`, or empty if none is kept.
    frozen: Params  # The teacher's or reference model's weights, except those shared with `base`.
    optimizer: Any
    averages: dict[str, metrics.Average]  # Metrics averaged since the last log line.

    @property
    def averaged(self) -> Params:
        """All the weights for sampling, with the moving average if there is one."""
        return self.base | (self.ema or self.params)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    """The pure functions of training, which `Programs` compiles."""

    model: ModelConfig
    frozen: ModelConfig
    objective: Objective
    optimizer: optax.GradientTransformation
    updates: int  # The number of optimiser updates on each step's batch.
    accumulation: int
    ema_decay: float
    seed: int
    measures: tuple[str, ...] = ()  # The names of the extra metrics to average.
    shares_base: bool = False  # Whether the frozen model uses LoRA's base instead of a copy.

    def promoted(self) -> "Trainer":
        """Returns the trainer for later distillation rounds, whose teacher is a past student."""
        return dataclasses.replace(self, frozen=self.model, shares_base=self.model.lora_rank > 0)

    def key(self, step: Int[Array, ""] | int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self.seed), step)

    def empty_averages(self) -> dict[str, metrics.Average]:
        return {name: metrics.Average.empty() for name in ("loss", "grad_norm", *self.measures)}

    def model_with(self, state: TrainState, params: Params) -> Transformer:
        return with_params(self.model, state.base | params)

    def frozen_model(self, state: TrainState) -> Transformer | None:
        if not self.objective.needs_frozen:
            return None
        params = state.base | state.frozen
        return with_params(self.frozen, {x: params[x] for x in abstract_params(self.frozen)})

    def _frozen_weights(self, params: Params, base: Params) -> Params:
        """Returns the frozen weights that are not shared with `base`, in their stored dtype."""
        shared = {name: x.shape for name, x in base.items() if self.shares_base}
        own = {name: x for name, x in params.items() if shared.get(name) != x.shape}
        narrow = "bfloat16" in (self.model.precision, self.frozen.precision)
        return optax.tree.cast(own, jnp.bfloat16 if narrow else jnp.float32)

    def init(self, params: Params | None = None, frozen: Params | None = None) -> TrainState:
        """Returns the initial state. Weights that are not given are initialized randomly."""
        params = init_params(self.model, self.key(0)) | (params or {})
        params, base = lora.split(self.model, params)
        params = optax.tree.cast(params, jnp.float32)
        frozen = init_params(self.frozen, self.key(0)) | (frozen or {})
        return TrainState(
            step=jnp.int32(0),
            params=params,
            base=optax.tree.cast(base, self.model.base_dtype),
            ema=params if self.ema_decay else {},
            frozen=self._frozen_weights(frozen, base) if self.objective.needs_frozen else {},
            optimizer=self.optimizer.init(params),
            averages=self.empty_averages(),
        )

    def step(
        self, state: TrainState, batch: Any, measured: Mapping[str, Any] | None = None
    ) -> tuple[TrainState, Float[Array, ""]]:
        """Returns the next state and the loss. A non-finite update is skipped and gives NaN."""
        step = state.step + 1
        context = Context(self.frozen_model(state), self.model_with(state, state.params), step)
        keys = jax.random.split(self.key(step), self.updates)
        keys = keys if self.updates > 1 else self.key(step)[None]

        def update(
            moving: TrainState, index: Int[Array, ""]
        ) -> tuple[TrainState, dict[str, Array]]:
            noised = self.objective.corrupt(keys[index], batch, context._replace(update=index))
            number = state.step * self.updates + index + 1
            moving, values = self.update(moving._replace(base=state.base), noised, number)
            return moving._replace(base={}), values

        moving = state._replace(base={}, frozen={})  # A scan may copy its carry.
        moving, values = jax.lax.scan(update, moving, jnp.arange(self.updates))
        state = moving._replace(base=state.base, frozen=state.frozen)
        values = jax.tree.map(jnp.mean, values | dict(measured or {}))
        averages = {
            name: average.merge(metrics.Average.from_model_output(values[name]))
            for name, average in state.averages.items()
        }
        return state._replace(step=step, averages=averages), values["loss"]

    def update(
        self, state: TrainState, noised: Any, number: Int[Array, ""]
    ) -> tuple[TrainState, dict[str, Array]]:
        loss, grads = self.gradient(state, noised, number)
        updates, optimizer = self.optimizer.update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        # The decay warms up, or the random initial weights would dominate a short run's average.
        decay = jnp.minimum(self.ema_decay, number / (number + 9))
        ema = {name: decay * old + (1 - decay) * params[name] for name, old in state.ema.items()}
        norm = optax.tree.norm(grads)
        finite = jnp.isfinite(loss + norm + optax.tree.norm(params))
        old = {"params": state.params, "ema": state.ema, "optimizer": state.optimizer}
        new = optax.tree.where(finite, {"params": params, "ema": ema, "optimizer": optimizer}, old)
        return state._replace(**new), {"loss": jnp.where(finite, loss, jnp.nan), "grad_norm": norm}

    def gradient(
        self, state: TrainState, noised: Any, number: Int[Array, ""] | int = 1
    ) -> tuple[Float[Array, ""], Params]:
        """Returns the loss and gradient, normalized once so micro-batching changes neither."""

        def split(x: Array) -> Array:  # Strided, so that every row stays on its device.
            x = x.reshape(-1, self.accumulation, *x.shape[1:]).swapaxes(0, 1)
            return constrain(self.model.mesh, x, None, "batch")

        parts, structure = jax.tree.flatten(noised, is_leaf=lambda x: isinstance(x, Shared))
        batched = {i: split(x) for i, x in enumerate(parts) if not isinstance(x, Shared)}

        def add(sums: Any, each: tuple[dict[int, Array], PRNGKeyArray]) -> tuple[Any, None]:
            micro_batch, key = each
            leaves = [micro_batch.get(i, x) for i, x in enumerate(parts)]
            rows = jax.tree.unflatten(structure, leaves)

            def loss(params: Params) -> tuple[Float[Array, ""], Float[Array, ""]]:
                return self.objective.loss(self.model_with(state, params).with_dropout(key), rows)

            return optax.tree.add(sums, jax.value_and_grad(loss, has_aux=True)(state.params)), None

        zeros = (jnp.float32(0), jnp.float32(0)), optax.tree.zeros_like(state.params)
        keys = jax.random.split(jax.random.fold_in(self.key(number), 2**31 - 2), self.accumulation)
        ((total, count), grads), _ = jax.lax.scan(add, zeros, (batched, keys))
        scale = 1 / jnp.maximum(count, 1)
        return total * scale, optax.tree.scale(scale, grads)
