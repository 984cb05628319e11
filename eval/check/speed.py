"""Measures tokens a second and model FLOPs utilisation (MFU) on one device."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from mdlm.checkpoints.run_folder import model_config
from mdlm.core.sizes import round_up
from mdlm.eval.bench.setup import Setup, random_model, writer
from mdlm.eval.bench.text import SMALL
from mdlm.eval.bench.timing import Result, race, unchecked
from mdlm.eval.bench.training import PLAIN_ADAMW, TrainingSteps
from mdlm.eval.check.outcome import Check, CheckFailed
from mdlm.model.config import compute_dtype
from mdlm.model.params import abstract_params, stacked
from mdlm.training.speed import peak_tflops, step_flops


class Workload(NamedTuple):
    model: dict[str, Any]  # Fields of the `text` recipe.
    vocabulary: int
    rows: int
    length: int
    steps: int  # Training steps in one timing.
    matrix: int  # The side of the square matrices whose product is timed.


CPU = Workload(SMALL, 4096, rows=4, length=256, steps=4, matrix=2048)
# For an accelerator, by the bytes that JAX may allocate on it.
ACCELERATORS = {
    48e9: Workload({"size": "400m"}, 32_768, rows=8, length=1024, steps=16, matrix=8192),
    14e9: Workload({"size": "100m"}, 32_768, rows=8, length=1024, steps=16, matrix=8192),
    0: Workload({"size": "30m"}, 8192, rows=4, length=1024, steps=16, matrix=4096),
}


def checks() -> dict[str, Check]:
    return {"matmul": matmul, "training": training, "sampling": sampling}


def workload() -> Workload:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return CPU
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    return next(work for least, work in ACCELERATORS.items() if memory >= least)


@functools.cache
def matmul() -> Result:
    side, count = workload().matrix, 4
    dtype = compute_dtype("auto", side)
    x = jax.random.normal(jax.random.key(0), (side, side), dtype) * side**-0.5

    def product(a: Any, b: Any) -> Any:
        return jnp.matmul(a, b, preferred_element_type=jnp.float32).astype(dtype)

    chain = jax.jit(lambda x: functools.reduce(product, [x] * (count + 1)))
    seconds = _time("matrix products", lambda: chain(x).block_until_ready())["median"]
    return {"tflops": count * 2 * side**3 / seconds / 1e12, "dtype": dtype, "side": side}


def training() -> Result:
    work = workload()
    config = _recipe(work)
    steps, losses = TrainingSteps(config, work.vocabulary, work.steps), []
    flops = work.steps * step_flops(steps.trainer, steps.state, (steps.batches[0], {}))
    timed = _time("training", lambda: losses.extend(steps()))
    if not all(map(math.isfinite, losses)):
        raise CheckFailed("the loss is not finite")
    return _figures(config, timed, tokens=steps.work[0], flops=flops)


def sampling() -> Result:
    """Times `confidence` at 4 tokens a pass. The FLOPs count only the layers' weight matrices."""
    work, setup = workload(), Setup()
    config = _recipe(work)
    model = random_model(config, work.vocabulary)
    tokens = work.length // 4
    prompts = setup.prompts(model, config.train.batch_size, tokens)
    write, results = writer(model, prompts, "confidence", steps=tokens // 4), []
    timed = _time("sampling", lambda: results.append(write()))
    shapes = abstract_params(model_config(config, model.tokenizer))
    weights = sum(x.size for name, x in shapes.items() if stacked(name))
    flops = 2 * weights * sum(x.positions for x in results[0])
    figures = _figures(config, timed, tokens=sum(x.tokens for x in results[0]), flops=flops)
    return figures | {
        "length": setup.block + tokens,
        "tokens_per_pass": tokens / results[0][0].passes,
    }


def _recipe(work: Workload) -> ConfigDict:
    rows = round_up(work.rows, jax.device_count())  # A recipe's batch must fit all devices.
    fields = {"train.batch_size": rows, "data.length": work.length, "optimizer.warmup_steps": 1000}
    return Setup().recipe("text", PLAIN_ADAMW | work.model | fields)


def _time(label: str, run: Callable[[], Any]) -> Result:
    return race(label, run, {}, unchecked, work=(1, "calls"), repeats=3)["sides"]["mdlm"]


def _figures(config: ConfigDict, timed: Result, tokens: int, flops: int) -> Result:
    tflops, peak = flops / timed["median"] / 1e12, peak_tflops() or matmul()["tflops"]
    return {
        "tokens_per_second": tokens / timed["median"],
        "mfu": tflops / peak,
        "peak_source": "data sheet" if peak_tflops() else "measured matmul throughput",
        "peak_tflops": peak,
        "tflops": tflops,
        "warm_up_seconds": timed["warm_up_seconds"],
        "width": config.model.width,
        "layers": config.model.layers,
        "rows": config.train.batch_size,
        "length": config.data.length,
    }
