"""Layer weights, stacked on a leading axis N or stored separately, and the loop over layers."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class TransposedKernel(NamedTuple):
    """A kernel that is stored as its transpose."""

    matrix: Any  # [O, I], or its shape.


class UnstackedLayers(tuple[Any, ...]):
    """A weight that is stored as one array per layer, and not as one stacked array."""


jax.tree_util.register_pytree_node(
    UnstackedLayers, lambda x: (x, None), lambda _, x: UnstackedLayers(x)
)


def _each(function: Callable[[Any], Any], layers: Any) -> Any:
    return jax.tree.map(function, layers, is_leaf=lambda x: isinstance(x, UnstackedLayers))


def has_unstacked_layers(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, UnstackedLayers))
    return any(isinstance(leaf, UnstackedLayers) for leaf in leaves)


def held(x: Any, flip: bool) -> Any:
    """Returns a JAX array, NumPy array or shape on the device, transposed if `flip` is set."""
    if isinstance(x, jax.ShapeDtypeStruct):
        x = x.update(shape=x.shape[::-1]) if flip else x
    elif flip or not isinstance(x, jax.Array):
        x = jax.device_put(x.T if flip else x).block_until_ready()
    return TransposedKernel(x) if flip else x


def stack_layers(tree: Any) -> Any:
    """Undoes unstacking and transposing."""

    def plain(x: Any) -> Any:
        if isinstance(x, UnstackedLayers):
            return jnp.stack([*map(plain, x)])
        return x.matrix.T if isinstance(x, TransposedKernel) else x

    stored = UnstackedLayers | TransposedKernel
    return jax.tree.map(plain, tree, is_leaf=lambda x: isinstance(x, stored))


def top(layers: Any, count: int) -> Any:
    return _each(
        lambda x: UnstackedLayers(x[-count:]) if isinstance(x, UnstackedLayers) else x[-count:],
        layers,
    )


def scan(
    step: Callable[..., tuple[Any, Any]],
    carry: Any,
    layers: Any,
    *each: Any,
    unroll: bool,
    **final: Any,
) -> tuple[Any, Any]:
    """Scans the layers. `step(carry, layer, *each)` returns the carry and an output to stack.

    If the layers are unstacked, the last layer's step also gets the keyword hints in `final`.
    """
    first = jax.tree.leaves(layers, is_leaf=lambda x: isinstance(x, UnstackedLayers))[0]
    if not isinstance(first, UnstackedLayers):
        return jax.lax.scan(lambda x, xs: step(x, *xs), carry, (layers, *each), unroll=unroll)
    steps = [jax.jit(step)] * (len(first) - 1) + [functools.partial(step, **final)]  # Two traces.
    outputs = []
    for index, step in enumerate(steps):
        carry, output = step(carry, *_each(operator.itemgetter(index), (layers, *each)))
        outputs.append(output)
    return carry, jax.tree.map(lambda *x: jnp.stack(x), *outputs)
