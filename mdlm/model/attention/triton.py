"""The tiles of `flash` as Pallas kernels for a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from mdlm.model.attention import flash

TILE = 64  # Triton takes only powers of two, for the head width too.


def attend(q: Float[Array, "B L H K"], parts: Sequence[flash.Part]) -> Float[Array, "B L H K"]:
    return flash.attend(q, parts, _launch, TILE)


def _launch(body: Callable[..., Any], inputs: Any, like: Any) -> Any:
    rows, groups, sharing, tiles = like[0].shape[:4]

    def kernel(head: Any, *outputs: Any) -> None:
        tile = pl.program_id(0)
        for output, value in zip(outputs, body(tile, *head), strict=True):
            output[tile] = value.astype(output.dtype)

    def one_head(x: Any) -> pl.BlockSpec:
        """A block is only an address: the kernel loads the tiles that it indexes."""

        def place(tile: Array, head: Array, row: Array) -> tuple[Array | int, ...]:
            group = jax.lax.div(head, sharing) if x.shape[1] > 1 else 0
            member = jax.lax.rem(head, sharing) if x.shape[2] > 1 else 0
            return row, group, member, *[0] * (x.ndim - 3)

        return pl.BlockSpec((None, None, None, *x.shape[3:]), place)

    return pl.pallas_call(
        kernel,
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like),
        grid=(tiles, groups * sharing, rows),
        in_specs=[jax.tree.map(one_head, inputs)],
        out_specs=tuple(map(one_head, like)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        name=f"attention{body.__name__}",
    )(inputs)
