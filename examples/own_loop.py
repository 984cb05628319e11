"""Fine-tunes with a plain Flax loop: `python examples/own_loop.py MODEL LINES.txt NEW_FOLDER`."""

import sys
from pathlib import Path

import jax
import optax
from flax import nnx

import mdlm
from mdlm.objectives import Batch

model, lines = mdlm.load(sys.argv[1]), Path(sys.argv[2]).read_text().strip().splitlines()
loss, module = mdlm.make_loss(model), model.module
optimizer = nnx.Optimizer(module, optax.adamw(3e-4), wrt=nnx.Param)


@nnx.jit
def step(module: nnx.Module, optimizer: nnx.Optimizer, batch: Batch, key: jax.Array) -> jax.Array:
    value, grads = nnx.value_and_grad(loss)(module, batch, key)
    optimizer.update(module, grads)
    return value


for i in range(60):
    batch = model.batch([lines[(8 * i + j) % len(lines)] for j in range(8)])
    print(f"step {i}: loss {step(module, optimizer, batch, jax.random.key(i)):.3f}")

model.save(sys.argv[3])  # The steps changed `module`, and so `model`, in place.
