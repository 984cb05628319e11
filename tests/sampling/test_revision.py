"""Each rule that takes tokens back, against values worked out by hand and a NumPy loop."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import revisions
from scipy import stats
from toys import Attentive, Fixed, M, Watched, committed, run, scene

from mdlm.sampling import Shown
from mdlm.sampling.rules.asrd import Asrd
from mdlm.sampling.rules.less import Less
from mdlm.sampling.rules.reflect import Reflect, Reveal
from mdlm.sampling.rules.remdm import Remdm
from mdlm.sampling.rules.revise import Revise
from mdlm.sampling.rules.wino import WideDraft, Wino


def written_scene(probs, masked=(), **options):
    """Every position is editable, and those that are not masked hold token 0."""
    row, prediction = scene(probs, masked, **options)
    everywhere = jnp.ones_like(row.masked)
    givens = jnp.full_like(row.givens, -1)
    return row._replace(
        givens=givens, editable=everywhere, block=everywhere, written=~row.masked
    ), prediction


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "oracle", "options", "draft"),
    [
        ([Asrd()], revisions.asrd, {}, False),
        ([Asrd(withhold=True)], revisions.asrd, {"withhold": True}, False),
        (
            [Asrd(check="pass", anchor_cache=False)],
            revisions.asrd,
            {"check": "pass", "anchor_cache": False},
            False,
        ),
        (
            [Less(), Asrd(), Reflect()],
            revisions.asrd,
            {"with_less": True, "with_reflect": True},
            False,
        ),
        ([Reveal(reveals=6), Reflect()], revisions.reflect, {"reveals": 6}, False),
        ([Reflect()], revisions.reflect, {}, True),
        ([Wino()], revisions.wino, {}, False),
        ([Revise()], revisions.revise, {}, True),
    ],
)
def test_rule_equals_its_numpy_loop(rules, oracle, options, draft):
    changes = 0
    for seed in range(4):
        toy, rng = Attentive.random(seed, length=12), np.random.default_rng(seed)
        rows = np.where(rng.random((8, 12)) < 0.8 * (not draft), M, rng.integers(0, 5, (8, 12)))
        result = run(toy, rows.tolist(), rules, draft=draft)
        for row, tokens, passes in zip(rows.tolist(), result.tokens, result.passes, strict=True):
            state = revisions.State(toy, row, draft)
            oracle(state, **options)
            assert (tokens.tolist(), passes) == (state.x, state.passes)
            changes += sum(state.count.values())
    assert changes > 3


def test_asrd_guides_masks_and_perturbs_candidates():
    row, prediction = written_scene([[0.5, 0.5, 0, 0]] * 2, masked=[1])
    table = jnp.array([[3.0, 4], [1, 0], [6, 8], [0, 0], [0, 2]])
    uniform = prediction._replace(log_probs=jnp.maximum(prediction.log_probs, -80))  # V = 4.
    fresh = Asrd().init(scene([[1.0]] * 2)[0]._replace(mask_id=1))
    _, state = Asrd().revise(fresh, row, uniform, row.masked, uniform)

    def fed(*givens):
        shown = Asrd().feed(
            state, row._replace(givens=jnp.array(givens)), Shown(row.tokens, table=table)
        )
        return table[row.tokens] + shown.shift

    np.testing.assert_allclose(fed(1), [[3.8, 3.4], [0.05, 1.9]], atol=1e-5)  # g = 0.05.
    np.testing.assert_allclose(fed(2)[0], [3, 4], atol=1e-5)  # Parallel to the anchors.
    np.testing.assert_allclose(fed(-1), [[3, 4], [0, 2]])  # No anchors.


def test_reflect_takes_back_above_a_tie_and_six_times_at_most():
    row, prediction = written_scene([[0.40, 0.15, 0.45], [0.45, 0.1, 0.45], [0.1, 0.1, 0.8]])
    row = row._replace(mask_id=2, changes=jnp.array([5, 0, 6]))
    assert Reflect().revise(None, row, prediction, row.masked, None)[0].tolist() == [2, 0, 0]


def test_reflect_acts_on_a_slight_doubt_only_when_nothing_else_is_left():
    def after(*probs, masked=()):
        row, prediction = written_scene([[0.7, 0.1, 0.2], [0.9, 0.09, 0.01], *probs], masked)
        row = row._replace(mask_id=2)
        return (
            Reflect(last_odds=0.1).revise(None, row, prediction, row.masked, None)[0][:2].tolist()
        )

    assert after() == [2, 0]
    assert after([0.1, 0.1, 0.8]) == after([0.8, 0.1, 0.1], masked=[2]) == [0, 0]


def test_reflect_passes_over_masks_that_want_to_stay():
    row, prediction = scene([[0.45, 0.05, 0.5], [0.4, 0.3, 0.3]])
    prediction = prediction._replace(proposal=jnp.zeros(2, int))
    assert committed(Reveal(), (row._replace(mask_id=2), prediction)) == [1]


@pytest.mark.slow
def test_revise_replaces_only_a_clear_loser():
    toy = Fixed.of([[0.1, 0.7, 0.2], [0.4, 0.5, 0.1]])
    assert run(toy, [[0, 0]], Revise(), draft=True).tokens.tolist() == [[1, 0]]
    agreed = run(Fixed.writing([1] * 11), [[1] * 11, [1] * 3 + [None] * 8], Revise(), draft=True)
    assert agreed.passes.tolist() == [8, 3]


def test_wino_limits():
    assert [len(committed(WideDraft(), scene([[0.9, 0.1]] * m))) for m in (32, 12, 4)] == [20, 8, 4]
    assert len(committed(WideDraft(), scene([[0.9, 0.1]] * 6))) == 5
    row, answer = written_scene([[q, 1 - q] for q in (0.95, 0.5, 0.2, 0.85, 1, 1)], masked=[4, 5])
    for drafts, back in [(row.masked, [1, 2]), (row.masked.at[4].set(False), [])]:
        tokens, before = Wino().revise(jnp.int32(3), row, answer, drafts, answer)
        assert (np.flatnonzero(tokens != row.tokens).tolist(), before) == (back, drafts.sum())


@pytest.mark.parametrize(
    ("rule", "reveal", "back"),
    [
        (Remdm(), 0.208, [0.008] * 2),
        (Remdm(remasking="rescale"), 0.212, [0.012] * 2),
        (Remdm(remasking="conf"), 0.2, [0.321050, 0.478950]),
        (Remdm(remasking="loop"), 0.18, [0.02] * 2),
        (Remdm(eta=0.0), 0.2, [0, 0]),  # The ancestral sampler's (t - s) / t.
    ],
)
def test_remdm_from_a_half_to_six_tenths(rule, reveal, back):
    row, _ = written_scene([[1.0, 0.0]] * 3, masked=[2], step=5, steps=10)
    rates = rule.rates(jnp.array([0.9, 0.5, 0.0]), row)
    np.testing.assert_allclose([rates[0], *rates[1]], [reveal, *back, 0], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cap", "rescale", "conf", "loop"])
def test_remdm_takes_tokens_back_yet_keeps_its_schedule(name):
    toy, t = Watched(Fixed.writing([0] * 4000)), 1 - np.arange(20) / 20
    result = run(toy, [[M] * 4000], Remdm(remasking=name, eta=0.1), steps=20)
    masks = toy.masks()
    alpha = np.interp(t, [0, 0.05, 0.55, 1], [1, 0.9, 0.9, 0]) if name == "loop" else 1 - t
    np.testing.assert_allclose([len(m) / 4000 for m in masks], 1 - alpha, atol=0.03)
    assert (result.passes, result.capped) == (20, False)
    back = sum(len(set(after) - set(before)) for before, after in itertools.pairwise(masks))
    assert back > 100 or name == "conf"  # That one takes back a token or so in all.


def test_remdm_equals_its_numpy_chain():
    """For one position of a constant model, how often a step ends with it masked anew."""
    toy, steps, eta = Watched(Fixed.writing([0] * 5000)), 5, 0.3
    run(toy, [[M] * 5000], Remdm(eta=eta), steps=steps)
    masks = [set(positions) for positions in toy.masks()]
    for k in range(1, steps - 1):
        alpha_t, alpha_s = k / steps, (k + 1) / steps
        sigma = min(eta, (1 - alpha_s) / alpha_t)
        reveal = (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t)
        back, revealed = len(masks[k + 1] - masks[k]), len(masks[k] - masks[k + 1])
        assert stats.binomtest(back, 5000 - len(masks[k]), sigma).pvalue > 0.001
        assert stats.binomtest(revealed, len(masks[k]), reveal).pvalue > 0.001
