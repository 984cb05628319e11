"""Block, encoder-decoder, hybrid and autoregressive models: their attention, losses and bounds."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import MASK, dense_logits, run_of, tiny
from scipy.special import log_softmax

from mdlm.data.rows import Batch
from mdlm.inference.likelihood import score_rows
from mdlm.model.params import params_of, with_params
from mdlm.model.patterns import Pattern
from mdlm.objectives.block import Block, clean_pass
from mdlm.objectives.choose import make_objective
from mdlm.objectives.masked import Masked, Noised, masked_nll
from mdlm.sampling import Cache, Query

RNG = np.random.default_rng(0)
CLEAN = RNG.integers(0, 5, 12)
NOISY = np.where(RNG.random(12) < 0.5, MASK, CLEAN)
BLOCKED = ["block", "tied", "separate", "hybrid"]


@jax.jit
def logits(model, noisy, clean):
    present = jnp.ones((1, len(clean)), bool)
    first, cache = model.encode(Query.of(clean[None], present), None)
    return model(Query.of(noisy[None], present)._replace(cache=cache), len(noisy))[0], first[0]


def nats(model, bound, rows, draws=1, prompt_length=0):
    batch = Batch.of(np.array(rows), prompt_length)
    return (
        score_rows(model, bound, batch, draws=draws, batch_size=len(rows), seed=0)
        .nats.sum(axis=2)
        .mean(axis=0)
    )


def test_the_attention_of_four_positions_in_blocks_of_two():
    query = Query.of(jnp.zeros((1, 4), int), jnp.ones((1, 4), bool))
    query = query._replace(cache=Cache(None, None, query.positions))

    def rows(*visibilities):
        mask = np.hstack([visibility.mask()[0] for visibility in visibilities])
        return ["".join(str(int(x)) for x in row) for row in mask]

    noisy = Pattern(query, 2, 4, clean=False)
    assert rows(noisy.own(), noisy.cached()) == ["11000000"] * 2 + ["00111100"] * 2
    assert rows(Pattern(query, 2, 4, clean=True).own()) == ["1100"] * 2 + ["1111"] * 2
    assert rows(Pattern(query, 1, 4, clean=True).own()) == ["1000", "1100", "1110", "1111"]
    assert rows(Pattern(query, 1, 2, clean=True).own()) == ["1000", "1100", "0110", "0011"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", BLOCKED)
@pytest.mark.parametrize("window", [12, 8])
def test_both_passes_equal_numpy_with_one_dense_mask(kind, window):
    model = tiny(kind, data__length=window)
    np.testing.assert_allclose(
        logits(model, NOISY, CLEAN), dense_logits(model, NOISY, CLEAN), atol=2e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", BLOCKED)
def test_a_block_sees_neither_later_blocks_nor_its_own_clean_copy(kind):
    model, (noisy, clean) = tiny(kind), np.array([NOISY, CLEAN])
    before = logits(model, NOISY, CLEAN)[0]
    clean[4:], noisy[8:] = (clean[4:] + 1) % 5, (noisy[8:] + 1) % 6
    np.testing.assert_array_equal(logits(model, noisy, clean)[0][:8], before[:8])
    assert np.abs(logits(model, NOISY, clean)[0] - before)[8:].min() > 0

    def losses(row):
        batch = Batch.of(row[None])
        noised = Masked(block_size=4, min_t=0.5).corrupt(jax.random.key(0), batch)
        return masked_nll(clean_pass(model, batch).denoiser, noised)[0]

    first, second = losses(CLEAN), losses(clean)
    assert first[:4].any() and (first[:4] == second[:4]).all()


def loss_and_gradient(kind, **fields):
    run = run_of(kind, **fields)
    objective = make_objective(run.config, run.tokenizer)
    batch = Batch.of(np.array([CLEAN, np.where(np.arange(12) < 7, CLEAN, -1)] * 4), np.arange(8))
    noised = objective.corrupt(jax.random.key(0), batch)

    def loss(params):
        return objective.loss(with_params(run.model_config, params), noised)[0]

    return jax.jit(jax.value_and_grad(loss))(params_of(tiny(kind, **fields)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fields", "same"),
    [("block", {"model__block_size": 12}, "full"), ("tied", {"model__decoder_layers": 2}, "block")],
)
def test_one_whole_block_and_a_whole_decoder_change_no_loss_or_gradient(kind, fields, same):
    ours, theirs = loss_and_gradient(kind, **fields), loss_and_gradient(same)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["separate", "gemma"])
def test_gradients_reach_every_weight(kind):
    _, gradients = loss_and_gradient(kind)
    assert not [name for name, x in gradients.items() if not 0 < np.abs(x).max() < np.inf]


def test_one_whole_block_has_the_full_sequence_bound():
    whole = nats(tiny("block", model__block_size=12), Masked(block_size=12), [CLEAN] * 2, 4)
    np.testing.assert_allclose(whole, nats(tiny("full"), Masked(), [CLEAN] * 2, 4), rtol=1e-5)


@pytest.mark.parametrize("kind", ["block", "ar"])
def test_blocks_of_one_and_ar_have_the_exact_left_to_right_likelihood(kind):
    model, rows = tiny(kind, model__block_size=1), list(itertools.product(range(5), repeat=3))
    values = nats(model, Masked(block_size=1) if kind == "block" else None, rows)
    assert np.exp(-values).sum() == pytest.approx(1, abs=1e-5)
    noisy, clean = dense_logits(model, [MASK] * 3, list(rows[38]))
    steps = noisy if kind == "block" else np.vstack([model.first_logits, clean[:-1]])
    expected = -log_softmax(steps[:, :MASK], axis=1)[range(3), rows[38]].sum()
    assert values[38] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "prompt_length"), [("block", 0), ("separate", 5)])
def test_the_bound_and_the_loss_estimate_the_mean_over_orders(kind, prompt_length):
    model, row, exact = tiny(kind), CLEAN[:7], 0
    for block in (range(prompt_length, 4), range(max(prompt_length, 4), 7)):
        orders = list(itertools.permutations(block))
        for order, n in itertools.product(orders, range(len(block))):
            noisy = np.where(np.isin(range(7), order[n:]), MASK, row)
            scores = dense_logits(model, noisy, row)[0][order[n], :MASK]
            exact -= log_softmax(scores)[row[order[n]]] / len(orders)
    masked, batch = Masked(block_size=4), Batch.of(np.array([row] * 4000), prompt_length)
    noised = masked.corrupt(jax.random.key(0), batch)
    losses = jax.jit(lambda: masked_nll(clean_pass(model, batch).denoiser, noised))().sum(axis=1)
    for values in (nats(model, masked, [row] * 1000, 2, prompt_length), losses):
        assert abs(values.mean() - exact) < 4 * values.std() / np.sqrt(len(values)) < 0.2 * exact


def test_the_hybrid_loss_of_uniform_logits():
    model = tiny("hybrid")
    zeros = {"head": jnp.zeros((16, 6)), "first": jnp.zeros(6)}
    model = with_params(model.config, params_of(model) | zeros)
    batch = Batch.of(CLEAN[None], 3)
    noised = Noised(batch, jnp.asarray(batch.targets), jnp.ones((1, 1)))
    total, count = Block(diffusion=Masked(), diffusion_weight=0.3).loss(model, (batch, noised))
    assert (total / count, count) == pytest.approx((1.3 * np.log(5), 9), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hybrid", "ar", "uniform", "gemma", "reflect"])
def test_rows_without_targets_or_tokens_stay_finite(kind):
    run = run_of(kind, objective__max_t=1e-3)
    objective = make_objective(run.config, run.tokenizer)
    rows = np.array([CLEAN, CLEAN, [-1] * 12])
    noised = objective.corrupt(jax.random.key(0), Batch.of(rows, np.array([0, 12, 0])))
    loss = jax.value_and_grad(lambda model: objective.loss(model, noised), has_aux=True)
    (total, count), gradients = jax.jit(loss)(tiny(kind))
    assert count == 12 and all(np.isfinite(x).all() for x in [total, *jax.tree.leaves(gradients)])
