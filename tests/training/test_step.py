import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from commands import TINY_FIELDS

from mdlm.checkpoints.run_folder import Run
from mdlm.core.config import complete
from mdlm.data.rows import Batch
from mdlm.data.tokenizers import CharTokenizer
from mdlm.objectives.masked import Masked
from mdlm.training.optimizer import make_optimizer, rate_factor
from mdlm.training.programs import make_trainer

RNG = np.random.default_rng(0)
UNEVEN = Batch.of(
    np.where(np.arange(12) < RNG.integers(1, 13, (8, 1)), RNG.integers(0, 3, (8, 12)), -1)
)


def trainer_with(fields):
    config = complete(TINY_FIELDS | {"model.dtype": "float32"} | fields)
    return make_trainer(Run(Path(), config, CharTokenizer("abc"), ""))


@pytest.fixture(scope="module")
def start():
    return jax.jit(trainer_with({}).init)()


@pytest.mark.slow
def test_micro_batches_of_uneven_rows_give_the_same_step(start):
    steps = [jax.jit(trainer_with({"train.accumulation": n}).step) for n in (1, 4)]
    with jax.default_matmul_precision("highest"):
        (whole, loss), (split, split_loss) = (step(start, UNEVEN) for step in steps)
    np.testing.assert_allclose(split_loss, loss, rtol=1e-6)
    assert whole.step == split.step == 1
    for a, b in zip(jax.tree.leaves(whole), jax.tree.leaves(split), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)
    for name, old in start.params.items():  # The decay has warmed up to 1 / (1 + 9).
        assert np.abs(whole.params[name] - old).max() > 1e-4
        np.testing.assert_allclose(whole.ema[name], 0.1 * old + 0.9 * whole.params[name], atol=1e-6)


def test_sums_and_counts_are_added_before_dividing(start):
    class Given(Masked):
        def loss(self, model, noised):
            return noised[0, 0], noised[0, 1]

    trainer = dataclasses.replace(trainer_with({"train.accumulation": 2}), objective=Given())
    assert trainer.gradient(start, jnp.array([[2.0, 1.0], [3.0, 3.0]]))[0] == 1.25


def test_no_masks_no_targets_and_the_smallest_t_stay_finite(start):
    gradient, key = jax.jit(trainer_with({}).gradient), jax.random.key(0)
    smallest = Masked(max_t=1e-3).corrupt(key, UNEVEN)
    no_masks = smallest._replace(masked=jnp.zeros_like(smallest.masked))
    no_targets = Masked().corrupt(key, Batch.of(np.full((8, 12), -1)))
    for noised in (no_masks, no_targets):
        loss, grads = gradient(start, noised)
        assert loss == optax.tree.norm(grads) == 0
    loss, grads = gradient(start, smallest._replace(masked=jnp.array(UNEVEN.targets)))
    assert loss > 100 and np.isfinite(loss + optax.tree.norm(grads))


def test_the_rate_warms_up_holds_and_cools_down():
    config = complete({"train.steps": 10, "optimizer.warmup_steps": 2, "optimizer.cooldown": 0.4})
    factors = [rate_factor(config, step) for step in range(10)]
    np.testing.assert_allclose(factors, [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_only_muon_orthogonalises_and_only_the_layers_matrices(name):
    fields = {"optimizer.name": name, "optimizer.warmup_steps": 0, "optimizer.learning_rate": 1.0}
    optimizer = make_optimizer(complete(fields))
    grads = {"layers.up.kernel": RNG.normal(size=(2, 16, 25)), "head": RNG.normal(size=(16, 25))}
    grads = jax.tree.map(jnp.array, grads)
    updates, _ = optimizer.update(grads, optimizer.init(grads), grads)
    assert np.ptp(np.abs(updates["head"])) < 0.01  # Adam's first step is the gradient's sign.
    singular = np.linalg.svd(updates["layers.up.kernel"], compute_uv=False)
    assert ((singular > 0.6) & (singular < 1.25)).all() == (name == "muon")


def test_gradients_are_clipped_before_the_optimiser_sees_them():
    optimizer = make_optimizer(complete({"optimizer.name": "adamw", "optimizer.clip_norm": 0.5}))
    grads = {"head": jnp.array([30.0, 40.0])}
    _, state = optimizer.update(grads, optimizer.init(grads), grads)
    np.testing.assert_allclose(optax.tree.get(state, "mu")["head"], [0.03, 0.04], rtol=1e-5)


@pytest.mark.parametrize("poison", [lambda x: jnp.nan * x, lambda x: jnp.sqrt(0 * x)])
def test_a_loss_or_a_gradient_that_is_not_finite_changes_nothing(start, poison):
    class Poisoned(Masked):
        def loss(self, model, noised):
            return poison(model.table.sum()), jnp.float32(1)

    trainer = dataclasses.replace(trainer_with({}), objective=Poisoned())
    after, loss = jax.jit(trainer.step)(start, UNEVEN)
    assert np.isnan(loss)
    for part in ("params", "ema", "optimizer"):
        jax.tree.map(np.testing.assert_array_equal, getattr(after, part), getattr(start, part))
