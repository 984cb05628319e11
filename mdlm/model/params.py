"""The model's weights as a flat dictionary, which is how they are optimised and stored."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx, traverse_util
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from mdlm.model.axes import partition
from mdlm.model.config import ModelConfig
from mdlm.model.stacks import stack_layers
from mdlm.model.transformer import Transformer

Params = dict[str, Float[Array, "..."]]


@functools.cache
def abstract_model(config: ModelConfig) -> Transformer:
    return jax.eval_shape(lambda: Transformer(config, jax.random.key(0)))


def _name(path: Iterable[Any]) -> str:
    """Returns a weight's stored name, as in `layers.query.kernel`, for its path in the module."""
    return ".".join(str(part) for part in path if part not in ("attention", "mlp"))


def _flat(model: Transformer) -> dict[str, nnx.Variable]:
    return {_name(path): param for path, param in nnx.to_flat_state(nnx.state(model))}


@functools.cache
def _paths(config: ModelConfig) -> dict[str, tuple[Any, ...]]:
    return {_name(path): path for path, _ in nnx.to_flat_state(nnx.state(abstract_model(config)))}


def params_of(model: Transformer) -> Params:
    return {name: param[...] for name, param in _flat(stack_layers(model)).items()}


def make_trainable(model: Transformer, source: Transformer) -> Transformer:
    """Gives the model the weights of `source`, stacked and in float32, as optimizers need."""
    params = _flat(model)
    for name, param in _flat(source).items():
        value = stack_layers(param.get_value())
        params[name].set_value(value if value.dtype == "float32" else value.astype("float32"))
    return model


def init_params(config: ModelConfig, key: PRNGKeyArray) -> Params:
    return params_of(Transformer(config, key))


def with_params(config: ModelConfig, params: dict[str, Any]) -> Transformer:
    state = traverse_util.unflatten_dict({_paths(config)[name]: x for name, x in params.items()})
    return nnx.merge(nnx.graphdef(abstract_model(config)), state)


def abstract_params(config: ModelConfig) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns each weight's shape and sharding, on the config's mesh or the default device."""
    mesh, device = config.mesh, jax.sharding.make_single_device_sharding(config.device)
    shapes = jax.eval_shape(params_of, abstract_model(config))
    return {
        name: jax.ShapeDtypeStruct(
            shapes[name].shape, "float32", sharding=NamedSharding(mesh, spec) if mesh else device
        )
        for name, spec in param_partitions(config).items()
    }


def stacked(name: str) -> bool:
    """Returns whether a weight has a leading axis of layers."""
    return bool(re.match(r"(layers|decoder|drafter\.layers)(_\d+)?\.", name))


def param_partitions(config: ModelConfig) -> dict[str, PartitionSpec]:
    """Returns how each weight is sharded."""
    return {
        name: partition(*["layers"] * stacked(name), *param.logical_axes)
        for name, param in _flat(abstract_model(config)).items()
    }
