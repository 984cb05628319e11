"""Measures what this machine can do at best, and each race's share of that."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mdlm.eval.bench.timing import CORES, Result
from mdlm.inference.language_model import LanguageModel, precision_of
from mdlm.model import native
from mdlm.model.params import abstract_params

BYTES, SIDE = 2**29, 2048  # An array that no cache holds, and the side of a large matrix.


def _best_seconds(*ways: Callable[[], Any]) -> float:
    def seconds(run: Callable[[], Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - began

    return min(seconds(run) for run in ways for _ in range(6))


def _by_kernel(rows: Any, matrix: Any) -> list[Callable[[], Any]]:
    if jax.default_backend() != "cpu" or not native.available():
        return []
    scales = [jnp.ones(len(matrix))] * (matrix.dtype == jnp.int8)
    return [functools.partial(jax.jit(native.products), rows.astype(jnp.float32), [matrix], scales)]


@functools.cache
def bandwidth() -> float:
    """Returns the most bytes a second that XLA, NumPy on all cores or our kernel reads."""
    x = jnp.ones((BYTES // 4096, 1024), jnp.float32)
    ways: list[Callable[[], Any]] = [functools.partial(jax.jit(jnp.max), x), *_by_kernel(x[:1], x)]
    with ThreadPoolExecutor(CORES) as pool:
        if jax.default_backend() == "cpu":
            parts = np.array_split(np.asarray(x), CORES)
            ways.append(lambda: [*pool.map(np.max, parts)])
        return x.nbytes / _best_seconds(*ways)


@functools.cache
def throughput(dtype: str) -> float:
    """Returns the most operations a second of XLA or our kernel, in a product of this dtype."""
    x, wide = jnp.ones((SIDE, SIDE), dtype), jnp.int32 if dtype == "int8" else jnp.float32
    product = jax.jit(functools.partial(jnp.matmul, preferred_element_type=wide))
    return 2 * SIDE**3 / _best_seconds(lambda: product(x, x), *_by_kernel(x, x))


def weights(model: LanguageModel) -> tuple[int, int]:
    """Returns the number of weights in the layers' matrices, and in the head."""
    config = model.denoiser.config  # type: ignore[attr-defined]
    sizes = (x.size for name, x in abstract_params(config).items() if name.endswith(".kernel"))
    return sum(sizes), config.width * config.vocab_size


def arithmetic(model: LanguageModel) -> str:
    about = precision_of(model)
    return about["quantize"] or about["precision"]


def of_bandwidth(race: Result, model: LanguageModel, passes: int) -> Result:
    """Adds the share of the memory bandwidth that reading the weights in each pass takes."""
    moved = passes * sum(weights(model)) * jnp.dtype(arithmetic(model)).itemsize
    return _with_share(race, "memory bandwidth", moved, bandwidth())


def of_throughput(race: Result, dtype: str, operations: int) -> Result:
    return _with_share(race, f"{dtype} matrix throughput", operations, throughput(dtype))


def of_passes(race: Result, model: LanguageModel, positions: int, predicted: int) -> Result:
    """Adds the share of matrix throughput, for products over these numbers of positions."""
    layers, head = weights(model)
    return of_throughput(race, arithmetic(model), 2 * (layers * positions + head * predicted))


def _with_share(race: Result, name: str, work: int, limit: float) -> Result:
    share = work / race["sides"]["mdlm"]["median"] / limit
    return race | {"limit": {"name": name, "per_second": limit, "share": share}}
