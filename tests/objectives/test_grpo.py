"""The loss of diffu-GRPO, and the built-in rewards."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import MASK, dense_logits, tiny
from scipy.special import log_softmax
from toys import Mixture

from mdlm.data.rows import Batch
from mdlm.objectives.base import Context
from mdlm.objectives.grpo import Grpo, GrpoExamples, MaskedGroup, advantages
from mdlm.objectives.rollouts import Rollouts
from mdlm.tasks.sudoku import valid_units

KEY, TOY = jax.random.key(0), Mixture.random(0, spread=1.0)


def rollouts_with(rewards, length=12, prompt=5):
    tokens = np.random.default_rng(0).integers(0, 4, (len(rewards), length))
    tokens[:, :prompt] = tokens[0, :prompt]
    batch = Batch.of(tokens, prompt)
    order, advantage = jnp.where(batch.targets, 0, -1), advantages(np.array([rewards], float))
    return Rollouts(batch, jnp.array(tokens), order, order >= 0, None, jnp.array(advantage))


def test_advantages_are_not_divided_by_their_spread():
    found = advantages(np.array([[1, 0, 0, 0, 0.5, 0], [0.1] * 6]))
    assert found.tolist() == [[0.75, -0.25, -0.25, -0.25, 0.25, -0.25], [0] * 6]


@pytest.mark.parametrize(
    ("advantage", "ratio", "gap", "cost"),
    [(0.75, 2, 1, -1.125), (-0.25, 2, 1, 0.5), (-0.25, 0.25, 1, 0.125), (0, 1, 0.5, 0.193147)],
)
def test_a_tokens_cost(advantage, ratio, gap, cost):
    view = MaskedGroup(jnp.array([[[1]]]), jnp.array([[5]]), jnp.array([[[1]]]))
    now, one = view.log_probs(TOY), jnp.ones((1, 1, 1))
    attempts = GrpoExamples(view, now - np.log(ratio), now + np.log(gap), advantage * one, one)
    assert float(Grpo(kl_weight=1.0).loss(TOY, attempts)[0]) == pytest.approx(cost, abs=1e-5)


@pytest.mark.slow
def test_the_ratio_is_1_until_the_weights_move_and_all_three_share_the_noise():
    objective = Grpo(prompt_mask=0.5)
    attempts = objective.corrupt(KEY, rollouts_with([1, 0, 0, 1]), Context(TOY, TOY))
    hidden = attempts.view.shown == TOY.mask_id
    assert hidden[:, 5:].all() and 0 < hidden[:, :5].mean() < 1
    for other in (attempts.old, attempts.reference):
        np.testing.assert_array_equal(attempts.view.log_probs(TOY), other)
    grads = jax.grad(lambda model: objective.loss(model, attempts)[0])(TOY)
    moved = Mixture(TOY.probs - 1e-3 * grads.probs)
    change = ((attempts.view.log_probs(moved) - attempts.old) * attempts.weight).sum(axis=2)
    assert change[0] @ attempts.advantage[0, :, 0] > 0


def test_equal_rewards_give_no_gradient_and_no_nan():
    attempts = Grpo().corrupt(KEY, rollouts_with([0.1] * 6), Context(TOY, TOY))
    loss, grads = jax.value_and_grad(lambda model: Grpo().loss(model, attempts)[0])(TOY)
    assert loss == optax.tree.norm(grads) == 0


@pytest.mark.parametrize("kind", ["full", "block"])
def test_the_one_pass_likelihood(kind):
    model, rollouts = tiny(kind), rollouts_with([0, 1])
    objective = Grpo(prompt_mask=0.0, kl_weight=0.0)
    attempts = jax.jit(objective.corrupt)(KEY, rollouts, Context(before=model))
    tokens = np.array(rollouts.tokens[1])
    logits, _ = dense_logits(model, np.where(np.arange(12) < 5, tokens, MASK), tokens)
    expected = log_softmax(logits[:, :MASK], axis=1)[np.arange(12), tokens]
    np.testing.assert_allclose(attempts.old[0, 1], expected, atol=1e-4)


def test_the_share_of_valid_units():
    assert valid_units("1234341221434321", {}) == 1
    assert valid_units("2234341221434321", {}) == 9 / 12
    assert valid_units("1" * 16, {}) == 0
