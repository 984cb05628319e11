"""The masked objective and its bound, against values worked out by hand and enumeration."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Fixed, M, Mixture

from mdlm.data.rows import Batch
from mdlm.inference.likelihood import score_rows
from mdlm.objectives.masked import Masked, Noised, masked_nll
from mdlm.objectives.parts import block_times, stratified
from mdlm.sampling.schedules import SCHEDULES


class Table(NamedTuple):
    """Any network at all: logits for each set of masks. Unlike a Mixture's, its orders disagree."""

    logits: jax.Array  # [sets of masks, positions, V]

    @property
    def mask_id(self):
        return self.logits.shape[-1] - 1

    def __call__(self, query, last):
        return self.logits[(query.tokens == self.mask_id) @ 2 ** jnp.arange(last)]


def mean_over_orders(table, row, targets):
    totals = []
    for order in itertools.permutations(targets):
        total = 0
        for n, i in enumerate(order):
            logits = np.asarray(table.logits[sum(2**j for j in order[n:]), i, :-1], np.float64)
            total += np.logaddexp.reduce(logits) - logits[row[i]]
        totals.append(total)
    return np.mean(totals)


def row_sums(objective, toy, batch):
    nll = masked_nll(toy, objective.corrupt(jax.random.key(0), batch))
    return np.asarray(nll, np.float64).sum(axis=1)


def row_bounds(toy, batch, draws, batch_size, seed):
    return score_rows(toy, Masked(), batch, draws=draws, batch_size=batch_size, seed=seed).nats.sum(
        axis=2
    )


def test_stratified_times():
    times = 0.001 + 0.999 * stratified(jnp.float32(0.6), 4)
    np.testing.assert_allclose(times, [0.6004, 0.85015, 0.1009, 0.35065], atol=1e-5)
    blocks = np.asarray(block_times(jax.random.key(0), (4, 6), 2))
    assert (blocks[:, ::2] == blocks[:, 1::2]).all() and len(set(blocks[0])) == 3
    np.testing.assert_allclose(np.diff(np.sort(blocks, axis=0), axis=0), 0.25, atol=1e-6)


def test_the_loss_divides_by_targets_and_bans_the_mask():
    toy = Fixed.of([[0.5, 0.5], [0.25, 0.75], [0.0, 1.0], [0.1, 0.9]])
    toy = Fixed(toy.logits.at[:, -1].set(9.0))
    masked = jnp.array([[True, True, False, False]])
    total, count = Masked().loss(
        toy, Noised(Batch.of(np.zeros((1, 4), int)), masked, jnp.full((1, 1), 2.0))
    )
    assert total / count == pytest.approx(1.039721, abs=1e-5)


def test_two_target_example():
    true = jnp.array([[0.5, 0.5], [0.8, 0.5], [0.5, 0.9], [0.5, 0.4]])
    toy = Table(jnp.log(jnp.stack([true, 1 - true, true], axis=-1)))
    batch = Batch.of(np.zeros((40_000, 2), int))
    draws = row_bounds(toy, batch, 1, 40_000, seed=0)[0]
    values, counts = np.unique(draws.round(5), return_counts=True)
    np.testing.assert_allclose(values, [0.210721, 0.446287, 1.609438], atol=1e-5)
    np.testing.assert_allclose(counts / 40_000, [0.25, 0.25, 0.5], atol=0.01)
    assert mean_over_orders(toy, [0, 0], [0, 1]) == pytest.approx(0.968971, abs=1e-5)
    assert (draws.mean(), draws.std()) == pytest.approx((0.968971, 0.645859), abs=0.01)
    assert row_sums(Masked(), toy, batch).mean() == pytest.approx(0.969611, abs=0.025)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_weighted_sum_over_all_mask_sets_is_the_mean_over_all_orders(schedule):
    toy, row = Table(jax.random.normal(jax.random.key(0), (16, 4, 4))), [2, 0, 1, 1]
    sets = np.array(list(itertools.product([False, True], repeat=4)))
    t = (jnp.arange(4000) + 0.5) / 4000
    rate, weight = (np.asarray(f(t)) for f in SCHEDULES[schedule][::2])
    weights = [np.mean(weight * rate**k * (1 - rate) ** (4 - k)) for k in sets.sum(1)]
    noised = Noised(Batch.of(np.array([row] * 16)), jnp.array(sets), jnp.array(weights)[:, None])
    total, _ = Masked().loss(toy, noised)
    assert total == pytest.approx(mean_over_orders(toy, row, range(4)), rel=1e-4)


@pytest.mark.parametrize("prompt_length", [0, 1])
def test_loss_and_bound_estimate_the_enumerated_value_of_the_targets(prompt_length):
    toy, row = Table(jax.random.normal(jax.random.key(1), (16, 4, 4))), [2, 0, 1, 1]
    exact = mean_over_orders(toy, row, range(prompt_length, 4))
    batch = Batch.of(np.array([row] * 20_000), prompt_length)
    estimates = [row_sums(Masked(schedule=name), toy, batch) for name in SCHEDULES]
    for values in [*estimates, row_bounds(toy, batch, 3, 20_000, seed=0).mean(0)]:
        assert abs(values.mean() - exact) < 4 * values.std() / np.sqrt(len(values)) < 0.1 * exact


def test_the_bound_of_an_exact_denoiser_is_its_likelihood():
    toy, row = Mixture.random(0, length=4, spread=1.0), [1, 4, 0, 2]
    exact = -sum(np.log(toy.posterior(row[:i] + [M] * (4 - i))[i, row[i]]) for i in range(4))
    bound = row_bounds(toy, Batch.of(np.array([row] * 2000)), 4, 2000, seed=0).mean()
    assert bound == pytest.approx(exact, rel=0.02)


def test_prompts_and_padding_are_never_masked_and_padding_changes_no_loss():
    toy, rows = Mixture.random(0), np.random.default_rng(0).integers(0, 5, (64, 8))
    padded = Batch.of(np.pad(rows, [(0, 0), (0, 5)], constant_values=-1), prompt_length=3)
    masked = Masked().corrupt(jax.random.key(0), padded).masked
    assert np.flatnonzero(masked.any(axis=0)).tolist() == [3, 4, 5, 6, 7]
    plain = row_sums(Masked(), toy, Batch.of(rows, prompt_length=3))
    np.testing.assert_allclose(row_sums(Masked(), toy, padded), plain, rtol=1e-5)
