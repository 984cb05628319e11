import jax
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


def test_the_leading_tokens_are_a_prefix_of_that_sort(values):
    rng, values = np.random.default_rng(1), values.reshape(-1, 9)
    weights = np.float32(rng.integers(0, 3, values.shape))  # Whole numbers hit the limit exactly.
    limits = np.float32(rng.integers(0, 14, len(values)))
    kept = np.asarray(jax.jit(jax.vmap(top.leading))(values, weights, limits))
    for row, weight, limit, found in zip(values, weights, limits, kept, strict=True):
        order = np.argsort(-row, kind="stable")
        before = np.cumsum(weight[order]) - weight[order]
        assert {*np.flatnonzero(found)} == {order[0], *order[before < limit]}
