"""Checks float32 on each device, and a whole model in bfloat16 and on a mesh against float32."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from mdlm.eval.bench.setup import Skipped
from mdlm.eval.bench.timing import Result
from mdlm.eval.check.models import VOCABULARY, random_params, small_config
from mdlm.eval.check.outcome import Check, relative_error, tolerance, within
from mdlm.model.config import ModelConfig, compute_dtype
from mdlm.model.params import Params, with_params
from mdlm.parallel.mesh import make_mesh
from mdlm.parallel.placement import fitting_rows, spread
from mdlm.sampling import Query

_LENGTH = 640  # Long enough for the model to choose a fused attention kernel.
_SHAPE = {"width": 256, "layers": 2, "heads": 4, "kv_heads": 2, "mlp_width": 512}


def checks() -> dict[str, Check]:
    return {"float32": float32, "bfloat16": lambda: _compare("bfloat16", None), "mesh": mesh}


def float32() -> Result:
    """The other checks rely on full-precision products, so these are compared with NumPy's."""
    a, b = np.random.default_rng(0).normal(size=(2, 512, 512)).astype(np.float32)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    with jax.default_matmul_precision("highest"):
        products = [jnp.matmul(*jax.device_put((a, b), device)) for device in jax.local_devices()]
    return within(1e-4, {"error": float(np.max([relative_error(x, expected) for x in products]))})


def mesh() -> Result:
    """The model is sharded over all devices, with FSDP and tensor parallelism where they divide."""
    if (devices := jax.device_count()) == 1:
        raise Skipped("there is only one device")
    tensor = math.gcd(devices, 2)
    shared = make_mesh({"fsdp": math.gcd(devices // tensor, 8), "tensor": tensor}, _SHAPE)
    return _compare(compute_dtype("auto", _SHAPE["width"]), shared) | {"mesh": dict(shared.shape)}


def _compare(dtype: str, shared: Mesh | None) -> Result:
    rows = fitting_rows(2, shared)
    logits, gradients = _run(_config(dtype).on(shared), rows)
    true_logits, true_gradients = _reference(rows)
    errors = [
        relative_error(gradients[name].ravel(), x.ravel()) for name, x in true_gradients.items()
    ]
    figures = {"logits_error": relative_error(logits, true_logits)}
    return within(
        tolerance(dtype, rounded=0.1), figures | {"gradient_error": float(np.max(errors))}
    )


def _config(dtype: str) -> ModelConfig:
    fields = {f"model.{name}": value for name, value in _SHAPE.items()}
    return small_config(fields | {"model.dtype": dtype, "data.length": _LENGTH})


@functools.cache
def _reference(rows: int) -> tuple[Any, dict[str, Any]]:
    with jax.default_matmul_precision("highest"):
        return _run(dataclasses.replace(_config("float32"), attention="dense"), rows)


def _run(config: ModelConfig, rows: int) -> tuple[Any, dict[str, Any]]:
    """The logits of a left-padded batch, and the gradient of a cross-entropy loss on them."""
    tokens, targets = np.random.default_rng(0).integers(VOCABULARY, size=(2, rows, _LENGTH))
    present = np.arange(_LENGTH)[None] >= np.arange(rows)[:, None] % 4 * 75

    def loss(params: Params, *batch: Array) -> tuple[Float[Array, ""], Float[Array, "B L V"]]:
        tokens, targets, present = batch
        logits = with_params(config, params)(Query.of(tokens, present), _LENGTH)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return losses.mean(where=present), logits * present[..., None]

    params = random_params(config)
    batch = spread((tokens, targets, present), config.mesh)
    gradients, logits = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(params, *batch))
    return logits, gradients
