"""Adapts a user's objective or noise schedule, and reports its mistakes in one line."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mdlm.core.errors import InputError
from mdlm.core.plugins import load_plugin, users_code
from mdlm.objectives.base import Context, Shared
from mdlm.sampling import Denoiser
from mdlm.sampling.schedules import Schedule


@dataclasses.dataclass(frozen=True, eq=False)
class UsersObjective:
    name: str
    objective: Any

    def __post_init__(self) -> None:
        if not all(hasattr(self.objective, method) for method in ("corrupt", "loss")):
            raise InputError(f"{self.name} is no objective; give it the methods corrupt and loss")

    @property
    def needs_frozen(self) -> bool:
        return getattr(self.objective, "needs_frozen", False)

    def corrupt(self, key: PRNGKeyArray, batch: Any, context: Context = Context()) -> Any:
        with users_code(f"{self.name}.corrupt"):
            noised = self.objective.corrupt(key, batch, context)
        rows = len(jax.tree.leaves(batch)[0])
        leaves = jax.tree.leaves(noised, is_leaf=lambda x: isinstance(x, Shared))
        shapes = [np.shape(x) for x in leaves if not isinstance(x, Shared)]
        if not shapes or any(not shape or shape[0] % rows for shape in shapes):
            raise InputError(
                f"{self.name}.corrupt gave the shapes {shapes}; return a tuple or a dict of "
                f"arrays that each have the batch's {rows} rows on their first axis"
            )
        return noised

    def loss(self, model: Denoiser, noised: Any) -> tuple[Float[Array, ""], Float[Array, ""]]:
        with users_code(f"{self.name}.loss"):
            result = self.objective.loss(model, noised)
        if not isinstance(result, tuple) or [*map(np.ndim, result)] != [0, 0]:
            raise InputError(f"{self.name}.loss must give two scalars; return a sum and a count")
        return jnp.asarray(result[0], jnp.float32), jnp.asarray(result[1], jnp.float32)


def users_schedule(name: str, settings: Mapping[str, Any]) -> Schedule:
    """Builds a schedule from a function `mask_rate(t, **settings)`, or a class of such callables.

    The loss weight is the derivative of the mask rate's logarithm.
    """
    given, grid = load_plugin(name), np.linspace(0, 1, 65, dtype=np.float32)
    with users_code(name), jax.ensure_compile_time_eval():
        rate: Any = (
            given(**settings) if inspect.isclass(given) else functools.partial(given, **settings)
        )

        def weight(t: Float[Array, "..."]) -> Float[Array, "..."]:
            value, slope = jax.jvp(rate, (t,), (jnp.ones_like(t),))
            return jnp.where(value > 0, slope / value, 0)

        rates, _ = np.asarray(rate(jnp.asarray(grid))), weight(jnp.asarray(grid))
    if rates.shape != grid.shape or not (np.diff([-1e-6, *rates, 1 + 1e-6]) >= 0).all():
        raise InputError(f"{name} is no noise schedule; return mask rates that rise within [0, 1]")
    return Schedule(rate, time=None, weight=weight)
