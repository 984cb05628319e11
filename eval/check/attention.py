"""Compares each attention implementation with a float32 reference, in outputs and gradients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mdlm.eval.bench.timing import Result
from mdlm.eval.check.models import small_config
from mdlm.eval.check.outcome import Check, relative_error, tolerance, within
from mdlm.model import attention
from mdlm.model.patterns import Pattern
from mdlm.sampling import Cache, Query
from mdlm.sampling.denoiser import Shadows

ROWS, HEADS, KV_HEADS, BLOCK = 2, 4, 2, 32


class Case(NamedTuple):
    """An attention pattern. A length of 640 fills whole tiles of 128, and 544 does not."""

    length: int = 640
    head_width: int = 64
    padding: str = ""  # The side on which the second row is padded.
    block_size: int = 0
    cached: bool = False  # The noisy pass of a block model, which reads the clean pass's cache.
    documents: bool = False
    shadows: bool = False
    reach: int | None = None


CASES = {
    "full": Case(head_width=128),
    "left_padding": Case(length=544, head_width=128, padding="left"),
    "causal": Case(padding="right", block_size=1),
    "block_causal": Case(length=544, padding="left", block_size=BLOCK),
    "block_diffusion": Case(padding="right", block_size=BLOCK, cached=True),
    "local_documents": Case(documents=True, reach=64),
    "shadows": Case(length=544, padding="left", shadows=True),
}


def checks() -> dict[str, Check]:
    return {
        f"{path}/{dtype}/{name}": functools.partial(compare, path, dtype, case)
        for dtype in ("float32", "bfloat16")
        for path in attention.paths(jax.local_devices()[0], jnp.dtype(dtype))
        for name, case in CASES.items()
    }


def compare(path: str, dtype: str, case: Case) -> Result:
    """Runs the implementation `path` at the matmul precision that a model would use."""
    pattern = _pattern(case)
    config = dataclasses.replace(small_config({}), attention=path, local_reach=case.reach or 0)

    def attend(q: Float[Array, "B L H K"], *entries: Any) -> Float[Array, "B L H K"]:
        return attention.attend(q, entries[0], entries[1] if case.cached else None, pattern, config)

    output, gradients = _run(attend, case, dtype)
    true_output, true_gradients = _reference(case)
    errors = {"output_error": relative_error(output, true_output)}
    errors["gradient_error"] = float(np.max([*map(relative_error, gradients, true_gradients)]))
    return within(tolerance(dtype, rounded=0.08), errors)


def _pattern(case: Case) -> Pattern:
    slots = np.tile(np.arange(case.length), (ROWS, 1))
    padding = np.array([[0], [5 * BLOCK + 11]])
    sides = {"": slots >= 0, "left": slots >= padding, "right": slots < case.length - padding}
    present = sides[case.padding]
    query = Query.of(jnp.asarray(slots), jnp.asarray(present))
    if case.documents:
        query = query._replace(documents=jnp.asarray(slots // np.array([[200], [333]])))
    if case.shadows:  # The last block's slots are the shadows of the block before it.
        shadow = slots >= case.length - BLOCK
        query = query._replace(
            positions=query.positions - BLOCK * shadow,
            present=jnp.asarray(present & ~shadow),
            shadows=Shadows(jnp.asarray(shadow), jnp.asarray(present)),
        )
    if case.cached:  # A pattern reads only the positions of a cache.
        unused = jnp.zeros((0, ROWS, KV_HEADS, case.length, case.head_width))
        query = query._replace(cache=Cache(unused, unused, jnp.where(present, query.positions, -1)))
    clean = bool(case.block_size) and not case.cached
    return Pattern(query, case.block_size, case.length, clean, case.reach)


def _run(attend: Callable[..., Array], case: Case, dtype: str) -> tuple[Any, list[Any]]:
    """The output, and the gradients of the queries, keys and values, on fixed random inputs."""
    rng, query = np.random.default_rng(0), _pattern(case).query
    real = np.asarray(query.present | query.shadows.slots if query.shadows else query.present)
    real = real[..., None, None]  # The output at padding may be any finite value.

    def normal(*shape: int) -> Any:  # Exact in bfloat16, so that both types get the same inputs.
        return rng.normal(size=(ROWS, *shape, case.head_width)).astype(jnp.bfloat16).astype(dtype)

    @jax.jit
    def run(cotangent: Float[Array, "B L H K"], *inputs: Any) -> tuple[Array, list[Array]]:
        output, backward = jax.vjp(attend, *inputs)
        return output * real, jax.tree.leaves(backward(cotangent * real))

    cotangent, q = normal(case.length, HEADS), normal(case.length, HEADS)
    entries = [
        (normal(KV_HEADS, case.length), normal(KV_HEADS, case.length))
        for _ in range(1 + case.cached)
    ]
    return jax.device_get(run(cotangent, q, *entries))


@functools.cache
def _reference(case: Case) -> tuple[Any, list[Any]]:
    """JAX's own attention under a dense mask, which shares no arithmetic with ours."""
    pattern = _pattern(case)

    def attend(q: Float[Array, "B L H K"], *entries: Any) -> Float[Array, "B L H K"]:
        visibilities = [pattern.own(), pattern.cached()] if case.cached else [pattern.own()]
        masks = [jnp.broadcast_to(x.mask(), (ROWS, case.length, case.length)) for x in visibilities]
        keys, values = (jnp.concatenate(x, 2).swapaxes(1, 2) for x in zip(*entries, strict=True))
        mask = jnp.concatenate(masks, axis=2)[:, None]
        return jax.nn.dot_product_attention(q, keys, values, mask=mask, implementation="xla")

    with jax.default_matmul_precision("highest"):
        return _run(attend, case, "float32")
