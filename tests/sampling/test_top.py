import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mdlm.sampling import top


@pytest.fixture
def values():
    """With many ties, zeros of both signs, and banned tokens."""
    choices = np.float32([-np.inf, -1e30, -3.5, -1e-9, -0.0, 0.0, 0.25, 7])
    return np.random.default_rng(0).choice(choices, (3, 50, 9))


def test_the_best_tokens_are_those_of_a_stable_sort(values):
    order = np.argsort(-values, kind="stable")
    np.testing.assert_array_equal(jax.jit(top.argmax)(values), order[..., 0])
    values += 0  # `lax.top_k` puts 0 before -0.
    found, ids = jax.jit(jax.vmap(lambda rows: top.top_k(rows, 4)))(values)
    np.testing.assert_array_equal(ids, order[..., :4])
    np.testing.assert_array_equal(found, np.take_along_axis(values, order[..., :4], -1))


def assert_prefixes_of_a_stable_sort(values, weights, limits):
    leading = jax.jit(jax.vmap(lambda *row: top.leading(*row)))
    kept = np.asarray(leading(values, weights, limits))
    for row, weight, limit, found in zip(values, weights, limits, kept, strict=True):
        order = np.argsort(-row, kind="stable")
        before = np.cumsum(weight[order]) - weight[order]
        assert {*np.flatnonzero(found)} == {order[0], *order[before < limit]}


def test_the_leading_tokens_are_a_prefix_of_that_sort(values):
    rng, values = np.random.default_rng(1), values.reshape(-1, 9)
    weights = np.float32(rng.integers(0, 3, values.shape))  # Whole numbers hit the limit exactly.
    limits = np.float32(rng.integers(0, 14, len(values)))
    assert_prefixes_of_a_stable_sort(values, weights, limits)


def test_candidates_give_the_same_prefix_whether_or_not_they_suffice(monkeypatch):
    monkeypatch.setattr(top, "CANDIDATE_GROUPS", 6)
    rng = np.random.default_rng(2)
    values = np.float32(rng.normal(size=(400, 203)).round(1))  # The last group is not full.
    values[::5, 9:] = -np.inf
    weights = np.float32(rng.integers(0, 3, values.shape))
    limits = np.float32(rng.choice([*range(12), 60, 1000], len(values)))
    assert_prefixes_of_a_stable_sort(values, weights, limits)


def test_the_whole_vocabulary_is_searched_only_if_a_mapped_row_needs_it(monkeypatch):
    def recorded(values, *arguments):
        jax.debug.callback(lambda: searched.add(len(values)))
        return last_kept(values, *arguments)

    searched, last_kept = set(), top._last_kept
    monkeypatch.setattr(top, "_last_kept", recorded)
    monkeypatch.setattr(top, "CANDIDATE_GROUPS", 4)
    values = -jnp.arange(200.0)
    count = jax.jit(jax.vmap(lambda k: top.leading(values, jnp.ones(200), k).sum()))
    for limits, sizes in ([1, 24], {32}), ([1, 40], {32, 200}):
        assert count(np.array(limits)).tolist() == limits
        jax.effects_barrier()
        assert searched == sizes
