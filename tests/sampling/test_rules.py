"""Each commit rule against values worked out by hand, and against a NumPy loop."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy import optimize, stats
from toys import Fixed, M, Mixture, Watched, committed, run, scene

from mdlm.sampling import best
from mdlm.sampling.rules.ancestral import Ancestral
from mdlm.sampling.rules.confidence import Confidence
from mdlm.sampling.rules.entropy import Entropy
from mdlm.sampling.rules.klass import Klass, kl_divergence
from mdlm.sampling.rules.less import Less, Top, drift
from mdlm.sampling.rules.threshold import Threshold


def with_top(*confidences):
    return [[c, *[(1 - c) / 3] * 3] for c in confidences]


def sizes(rule, masks, confidence=0.8, **settings):
    """How many tokens each pass commits, under a constant model."""
    toy = Watched(Fixed.writing([0] * masks, confidence))
    run(toy, [[M] * masks], rule, **settings)
    return [len(positions) for positions in toy.order()]


@pytest.mark.parametrize(
    ("rule", "oracle", "settings"),
    [
        (Confidence, reference.confidence, {}),
        (Confidence, reference.confidence, {"order": "margin"}),
        (Confidence, reference.confidence, {"order": "entropy"}),
        (Threshold, reference.threshold, {"threshold": 0.7}),
        (Threshold, reference.threshold, {"factor": 1.0}),
        (Entropy, reference.entropy_bounded, {"bound": 0.9}),
        (Klass, reference.klass, {"threshold": 0.6, "max_kl": 0.05}),
        (Klass, reference.klass, {"threshold": 0.6, "max_kl": 0.05, "patience": 1}),
        (Less, reference.less, {}),
        (Less, reference.less, {"threshold": 0.5, "patience": 1, "drift_top_k": 2}),
        (Less, reference.less, {"form": "frontier"}),
        (Less, reference.less, {"form": "frontier", "lookahead": 2, "patience": 1}),
    ],
)
def test_rule_equals_its_numpy_loop(rule, oracle, settings):
    layouts = [{}, {"block_size": 5}, {"steps": 5}, {"block_size": 4, "steps": 7}, {"steps": 40}]
    for seed, layout in itertools.product(range(3), layouts):
        toy, rng = Mixture.random(seed), np.random.default_rng(seed)
        rows = np.where(rng.random((6, 16)) < 0.85, M, rng.integers(0, 5, (6, 16))).tolist()
        result = run(toy, rows, rule(), **settings, **layout)
        expected = [reference.decode(toy, row, oracle, **settings, **layout) for row in rows]
        assert list(zip(result.tokens.tolist(), result.passes.tolist(), strict=True)) == expected


def test_best_breaks_ties_leftwards_and_never_takes_a_non_candidate():
    score, among = jnp.array([9, 1, 2, 2, -jnp.inf]), jnp.array([0, 1, 1, 1, 1], bool)
    chosen = [np.flatnonzero(best(score, among, n)).tolist() for n in (0, 1, 3, 9)]
    assert chosen == [[], [2], [1, 2, 3], [1, 2, 3, 4]]


def test_llada_and_dream_quotas():
    assert sizes(Confidence(), 10, steps=4) == [3, 3, 2, 2]
    assert sizes(Confidence(quota="dream"), 10, steps=4) == [2, 2, 2, 4]


@pytest.mark.parametrize(("masks", "steps"), [(3, 10), (7, 7), (13, 100), (13, 5)])
def test_dream_quota_skips_only_its_empty_steps(masks, steps):
    grid, left, expected = np.linspace(1, 0.001, steps + 1), masks, []
    for k in range(steps):
        expected.append(int(left * (1 - grid[k + 1] / grid[k])) if k < steps - 1 else left)
        left -= expected[-1]
    assert sizes(Confidence(quota="dream"), masks, steps=steps) == [n for n in expected if n]


def test_orders_pick_different_positions():
    probs = [[0.62, 0.30, 0.08], [0.60, 0.20, 0.20], [0.58, 0.42, 0]]
    orders = ("confidence", "margin", "entropy")
    assert [committed(Confidence(order=o), scene(probs)) for o in orders] == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [({"order": "random"}, [1, 1, 1]), ({"order_temperature": 0.2}, np.exp([4.5, 3.5, 2.5]))],
)
def test_random_orders_follow_their_distribution(settings, weights):
    row, prediction = scene(with_top(0.9, 0.7, 0.5))

    def first(key):
        return Confidence(**settings).commit(jnp.int32(0), row._replace(key=key), prediction)[0]

    counts = np.array(jax.vmap(first)(jax.random.split(jax.random.key(0), 3000)).sum(0))
    assert stats.chisquare(counts, 3000 * np.array(weights) / sum(weights)).pvalue > 0.001


def test_threshold_and_factor():
    seen = scene(with_top(0.99, 0.95, 0.85, 0.70, 0.40))
    assert committed(Threshold(), seen) == [0, 1]
    assert committed(Threshold(factor=1.0), seen) == [0, 1, 2]
    assert committed(Threshold(threshold=1.0), seen) == [0]
    assert committed(Threshold(factor=1.0), scene(with_top(0.99, 0.4))) == [0]


def test_entropy_bound():
    def with_entropy(h):
        p = optimize.brentq(lambda p: reference.entropy(with_top(p)[0]) - h, 0.25, 1)
        return with_top(p)[0]

    probs = [with_entropy(h) for h in (0.90, 0.01, 0.40, 0.03, 0.05)]
    assert committed(Entropy(), scene(probs)) == [1, 2, 3, 4]
    assert committed(Entropy(bound=0.08), scene(probs)) == [1, 3, 4]
    assert committed(Entropy(), scene(probs, masked=[0])) == [0]


def test_klass_needs_two_calm_passes_in_a_row():
    now, far, near = [0.9, 0.1], [0.85, 0.15], [0.88, 0.12]
    records = kl_divergence(jnp.array([now, now]), jnp.array([far, near]))
    np.testing.assert_allclose(records, [0.010896, 0.001993], atol=1e-5)
    passes = [[near, far, [0.5, 0.5], near], [near, far, near, near], [now] * 4]
    scenes = [scene(probs, step=k) for k, probs in enumerate(passes)]
    assert committed(Klass(threshold=0.8), *scenes) == [0, 3]


def test_drift():
    def top(probs):
        return Top(jnp.array([*probs.values()]), jnp.array([*probs]))

    assert drift(top({0: 0.8, 1: 0.1}), top({0: 0.6, 2: 0.3})) == pytest.approx(0.145797, abs=1e-5)
    assert drift(top({0: 0.9, 1: 0.05}), top({0: 0.7, 1: 0.2})) == pytest.approx(0.034607, abs=1e-5)
    assert drift(top({0: 1.0}), top({1: 1.0})) == pytest.approx(np.log(2))
    assert drift(top({0: 1.0, 1: 1.5e-38}), top({0: 1.0, 1: 0.0})) == pytest.approx(0)


@pytest.mark.parametrize("form", ["block", "frontier"])
def test_less_waits_two_passes_and_ignores_the_temperature(form):
    assert sizes(Less(form=form), 8) == [1, 1, 6]
    assert sizes(Less(form=form), 8, temperature=5.0) == [1, 1, 6]
    assert sizes(Less(form=form), 8, block_size=4) == [1, 1, 2, 1, 1, 2]


@pytest.mark.parametrize(
    ("eligible", "wait", "expected"),
    [([3, 4, 6], 0, ([3, 4, 6], 0)), ([4, 7], 0, ([7], 1)), ([4, 7], 2, ([3], 0))],
)
def test_less_frontier(eligible, wait, expected):
    row, prediction = scene(with_top(*[0.8] * 7, 0.9), masked=[3, 4, 6, 7])
    eligible = jnp.array(np.isin(range(8), eligible))
    chosen, wait = Less().frontier(jnp.int32(wait), row, eligible, prediction.top_prob)
    assert (np.flatnonzero(chosen).tolist(), wait) == expected


def test_less_frontier_is_stricter_with_eos():
    def chosen(form, before, now, step):
        passes = [with_top(0.99, c) for c in (before, before, now)]
        return committed(Less(form=form), *(scene(p, step=step, stop=[0]) for p in passes))

    assert chosen("block", 0.85, 0.85, step=2) == [0, 1]
    assert chosen("frontier", 0.85, 0.85, step=2) == [0]  # It needs 0.897.
    assert chosen("frontier", 0.85, 0.85, step=59) == [0, 1]  # Now 0.84.
    assert chosen("frontier", 0.8, 0.96, step=2) == [0]  # A drift of 0.032.


def test_raw_logit_preset_depends_on_the_logits_offset():
    toy, rule = Fixed.writing([0] * 8, 0.5), Less(**Less.presets["logit"])
    passes = [run(Fixed(toy.logits + shift), [[M] * 8], rule).passes[0] for shift in (14.8, 15.0)]
    assert passes == [8, 3]


@pytest.mark.parametrize(("schedule", "revealed"), [("linear", 0.5), ("cosine", 0.458804)])
def test_ancestral_step_from_a_half_to_a_quarter(schedule, revealed):
    """Linear, with p = (0.8, 0.2): token 0, token 1 and the mask at 0.4, 0.1 and 0.5."""
    toy = Watched(Fixed.of([[0.8, 0.2]] * 200))
    run(toy, [[M] * 200] * 50, Ancestral(schedule=schedule), steps=4, temperature=1.0)
    assert len(toy.masks()) == 4
    outcomes = np.bincount(toy.calls[3][toy.calls[2] == 2])
    expected = np.array([0.8 * revealed, 0.2 * revealed, 1 - revealed]) * outcomes.sum()
    assert stats.chisquare(outcomes, expected).pvalue > 0.001


def test_ancestral_matches_the_enumerated_chain():
    toy, steps = Mixture.random(1, components=2, length=3, tokens=2, spread=0.5), 3
    chain = {(M, M, M): 1.0}
    for k in range(steps):
        after = dict.fromkeys(itertools.product([0, 1, M], repeat=3), 0.0)
        for row, mass in chain.items():
            reveal = 1 / (steps - k)  # (t - s) / t
            moves = [
                [*(reveal * p), 1 - reveal] if token == M else np.eye(3)[token]
                for token, p in zip(row, toy.posterior(row), strict=True)
            ]
            for new in after:
                after[new] += mass * np.prod([move[t] for move, t in zip(moves, new, strict=True)])
        chain = after
    tokens = run(toy, [[M] * 3] * 4000, Ancestral(), steps=steps, temperature=1.0).tokens
    expected = np.array([chain[row] for row in itertools.product([0, 1], repeat=3)])
    expected *= 4000 / expected.sum()
    assert stats.chisquare(np.bincount(tokens @ [4, 2, 1], minlength=8), expected).pvalue > 0.001
