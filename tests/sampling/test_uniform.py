"""Uniform-state diffusion: the two samplers, the loss and the bound."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import tiny
from scipy import stats
from scipy.special import softmax
from toys import Fixed, M, Watched, run, scene

from mdlm.data.rows import Batch
from mdlm.inference.likelihood import score_rows
from mdlm.objectives import uniform as objective
from mdlm.sampling import Query
from mdlm.sampling.rules.gemma import Gemma
from mdlm.sampling.rules.uniform import Uniform, without_own_token

P = np.array([0.7, 0.2, 0.1])


class Pair(NamedTuple):
    """Two positions, with logits for each pair of tokens that they show."""

    logits: jax.Array  # [first token, second token, position, V]
    mask_id = 3
    noise = "uniform"

    @classmethod
    def random(cls):
        return cls(jax.random.normal(jax.random.key(0), (3, 3, 2, 4)))

    def __call__(self, query, last):
        return self.logits[query.tokens[:, 0], query.tokens[:, 1]]

    def chain(self, steps):
        """The exact distribution of the posterior sampler's output."""
        probs, state = softmax(np.asarray(self.logits[..., :3], float), -1), np.full((3, 3), 1 / 9)
        for k in range(steps):
            r, alpha = k / (k + 1), (k + 1) / steps
            own = np.eye(3)[np.stack(np.indices((3, 3)), axis=-1)]
            w = (r * own + (1 - r) / 3) * (alpha * probs + (1 - alpha) / 3)
            w /= w.sum(-1, keepdims=True)
            state = np.einsum("ab,abc,abd->cd", state, w[:, :, 0], w[:, :, 1])
        return state


class Sure(Fixed):
    noise = "uniform"
    abilities = frozenset({"posterior"})


class Shows(Watched):
    noise, abilities = Sure.noise, Sure.abilities


jax.tree_util.register_pytree_node_class(Shows)


@pytest.mark.parametrize(
    ("step", "steps", "posterior", "expected"),
    [
        (2, 5, False, [0.219577, 0.703704, 0.076720]),
        (1, 2, False, [0.4375, 0.5, 0.0625]),
        (1, 2, True, [0.7, 0.2, 0.1]),  # On the last step, a posterior is the answer as it stands.
    ],
)
def test_the_posterior_step(step, steps, posterior, expected):
    row, prediction = scene([P], step=step, steps=steps)
    row = row._replace(
        tokens=jnp.array([1]), abilities=frozenset({"posterior"} if posterior else ())
    )
    weights = Uniform(temperature=1.0).weights(row, prediction.log_probs)[0]
    np.testing.assert_allclose(weights / weights.sum(), expected, atol=1e-5)


def test_a_posterior_without_its_own_token():
    posterior = jnp.log(jnp.array([[0.4375, 0.5, 0.0625]]))
    log_probs = without_own_token(posterior, jnp.array([1]), 0.5, jnp.ones(3, bool))
    np.testing.assert_allclose(np.exp(log_probs[0]), P, atol=1e-5)


def test_the_sampler_draws_from_its_enumerated_chain():
    toy = Pair.random()
    result = run(toy, [[M, M]] * 6000, Uniform(), steps=4, temperature=1.0)
    counts = np.bincount(result.tokens @ [3, 1], minlength=9)
    assert stats.chisquare(counts, 6000 * toy.chain(4).ravel()).pvalue > 0.001
    assert (result.passes == 4).all() and not result.capped.any()


@pytest.mark.slow
@pytest.mark.parametrize("rule", [Uniform(), Gemma()])
def test_givens_stay_noise_is_never_banned_and_the_batch_changes_nothing(rule):
    toy, row = Shows(Sure.of(np.full((9, 5), 0.2))), [1, M, M, 0, M, M, M]
    settings = {"banned": [2], "temperature": 1.0, "steps": 5}
    alone = run(toy, [row], rule, seeds=[7], **settings)
    batch = run(toy, [[M] * 9, [None, None, *row]], rule, seeds=[1, 7], **settings)
    assert batch.tokens[1, 2:].tolist() == alone.tokens[0].tolist()
    assert alone.tokens[0, [0, 3]].tolist() == [1, 0]
    jax.effects_barrier()
    assert set(np.concatenate([*toy.calls[5:], batch.tokens]).flat) == {0, 1, 3, 4}


def test_gemma_cools_from_eight_tenths():
    rows = [scene([P], step=k, steps=48)[0] for k in (0, 24, 47)]
    cooled = [Gemma(temperature=0.8).cooled(row) for row in rows]
    np.testing.assert_allclose(cooled, [0.8, 0.6, 0.408333], atol=1e-5)


def test_gemma_renoises_what_it_does_not_accept_and_ends_with_the_argmax():
    toy = Shows(Sure.writing([0, 1, 2, 3] * 2, confidence=[0.9999] * 4 + [0.6] + [0.4] * 3))
    result = run(toy, [[M] * 8] * 400, Gemma(), temperature=1.0, cooling=0.0, steps=3)
    jax.effects_barrier()
    right = [(shown == [0, 1, 2, 3] * 2).mean(axis=0) for shown in (*toy.calls, result.tokens)]
    np.testing.assert_allclose(right[0], 0.25, atol=0.08)
    np.testing.assert_allclose(right[1:3], [[1] * 4 + [0.6] + [0.25] * 3] * 2, atol=0.08)
    np.testing.assert_allclose(right[3], [1] * 4 + [0.6] + [1] * 3, atol=0.08)


def test_gemma_stops_early_once_it_is_sure_of_what_it_sees():
    sure, unsure = (Sure.writing([0, 1, 2, 3] * 2, confidence=c) for c in (0.9999, 0.9))
    passes = [run(t, [[M] * 8], Gemma(), temperature=0.8, steps=6).passes for t in (sure, unsure)]
    assert passes == [2, 6]


class Echo(NamedTuple):
    """Predicts the token after the one that it expected on the step before."""

    table = jnp.eye(4)
    mask_id, noise = 3, "uniform"
    abilities = frozenset({"posterior", "self_conditioning"})

    def __call__(self, query, last):
        memory = jnp.zeros((*query.tokens.shape, 4)) if query.memory is None else query.memory
        return 40 * jnp.roll(memory, 1, axis=-1) + 20 * self.table[None, :1]


@pytest.mark.slow
def test_self_conditioning_feeds_the_last_prediction_in_sampling_and_in_half_of_training():
    outputs = [run(Echo(), [[M] * 9], Gemma(), temperature=0.8, steps=s).tokens for s in (1, 2, 3)]
    assert [set(tokens.flat) for tokens in outputs] == [{0}, {1}, {2}]
    loss = objective.Uniform(mask_id=3, vocab_size=4, uniform_loss="cross_entropy")
    noised = loss.corrupt(jax.random.key(0), Batch.of(np.ones((1000, 2), int)))
    total, count = loss.loss(Echo(), noised)
    conditioned = float(noised.conditioned.mean())
    assert total / count == pytest.approx(20 * (1 - conditioned), rel=1e-4)
    assert conditioned == pytest.approx(0.5, abs=0.05)


def test_an_empty_memory_is_no_self_conditioning():
    query = Query.of(jnp.array([[0, 1, 2]]), jnp.ones((1, 3), bool))
    plain, empty, full = (
        tiny("gemma").embed(query._replace(memory=memory))
        for memory in (None, jnp.zeros((1, 3, 16)), jnp.ones((1, 3, 16)))
    )
    assert (plain == empty).all() and (plain != full).all()
    np.testing.assert_allclose((full**2).mean(-1), 1, atol=1e-4)


def udlm(probs, t):
    """The cost of true token 0 for each token shown and each t."""
    shown = jnp.tile(jnp.arange(3), (len(t), 1))
    log_probs = jnp.log(jnp.tile(jnp.array([*probs, 0.0]), (*shown.shape, 1)))
    terms = objective.udlm_terms(
        log_probs, 0 * shown, shown, jnp.array(t)[:, None], jnp.arange(4) < 3
    )
    return np.asarray(terms, float)


def test_the_loss_of_a_fixed_prediction_integrates_to_its_cross_entropy():
    np.testing.assert_allclose(udlm(P, [0.5])[0], [0.083297, 0.571482, 0.317848], atol=1e-5)
    np.testing.assert_allclose(udlm([1.0, 0, 0], [0.5]), 0, atol=1e-6)
    t = (np.arange(10_000) + 0.5) / 10_000
    weights = np.outer(1 - t, [1, 0, 0]) + t[:, None] / 3
    assert (weights * udlm(P, t)).sum(1).mean() == pytest.approx(0.356675, abs=1e-4)


def test_the_bound_and_the_loss_estimate_the_enumerated_integral_above_the_true_likelihood():
    toy, truth, exact = Pair.random(), [2, 0], 0
    t = ((np.arange(4000) + 0.5) / 4000)[:, None]
    a = [3 * (1 - t) * np.eye(3)[x] + t for x in truth]
    for shown in itertools.product(range(3), repeat=2):
        chance = a[0][:, shown[0]] * a[1][:, shown[1]] / 9
        for i, y in enumerate(shown):
            b = 3 * (1 - t) * softmax(np.asarray(toy.logits[shown][i, :3], float)) + t
            r, s = a[i] / a[i][:, [y]], b / b[:, [y]]
            exact += (chance * ((s - r + r * np.log(r / s)) / (3 * (1 - t))).sum(1)).mean()
    assert exact > -np.log(toy.chain(2000)[2, 0])
    loss, batch = (
        objective.Uniform(mask_id=3, vocab_size=4, min_t=1e-5),
        Batch.of(np.array([truth] * 40_000)),
    )
    values = (
        score_rows(toy, loss, batch, draws=4, batch_size=40_000, seed=0)
        .nats.sum(axis=2)
        .mean(axis=0)
    )
    assert abs(values.mean() - exact) < 4 * values.std() / 200 < 0.05 * exact
    total, _ = loss.loss(toy, loss.corrupt(jax.random.key(0), batch))
    assert total / 40_000 == pytest.approx(exact, rel=0.05)
