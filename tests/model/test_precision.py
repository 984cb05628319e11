"""bfloat16 and int8 in the model: what they compute, and how `auto` chooses."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import dense_logits, run_of, tiny

from mdlm.data.rows import Batch
from mdlm.model import config as settings
from mdlm.model import int8
from mdlm.model.params import abstract_params, init_params, with_params
from mdlm.model.products import products
from mdlm.model.storage import for_sampling
from mdlm.objectives.block import clean_pass

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="this is the CPU's behaviour")
WIDE = {"model__width": 192, "model__heads": 6, "model__kv_heads": 3, "model__mlp_width": 64}


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


@on_a_cpu
@pytest.mark.parametrize(
    ("has_it", "width", "chosen", "expected"),
    [
        (True, 576, "", "bfloat16"),
        (True, 128, "", "float32"),
        (False, 576, "", "float32"),
        (True, 576, "float32", "float32"),
    ],
)
def test_what_auto_chooses(has_it, width, chosen, expected, monkeypatch):
    monkeypatch.setattr(settings, "multiplies_bfloat16", lambda: has_it)
    monkeypatch.setenv("MDLM_DTYPE", chosen)
    assert settings.compute_dtype("auto", width) == expected


@on_a_cpu
def test_a_product_and_its_gradients_round_their_inputs_and_not_their_results():
    config = run_of("full", model__dtype="bfloat16").model_config
    rng = np.random.default_rng(0)
    x, kernel, grad = (jnp.asarray(rng.normal(size=s)) for s in [(3, 40), (40, 9), (3, 9)])
    y, back = jax.vjp(lambda x, k: products(config, x, [k], jnp.float32)[0], x, kernel)
    x, kernel, g = map(rounded, (x, kernel, grad))
    for found, expected in zip([y, *back(grad)], [x @ kernel, g @ kernel.T, x.T @ g], strict=True):
        assert found.dtype == jnp.float32
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_int8_survives_a_feature_that_is_far_larger_than_the_rest():
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(16, 256)), rng.normal(size=(256, 32))
    x[:, 7], kernel[7] = 200, 0
    found = int8.int8_product(jnp.asarray(x), int8.quantized(jnp.asarray(kernel)))
    step = np.abs(x).max(axis=1, keepdims=True) / 127
    errors = [np.std(y - x @ kernel) for y in (found, np.round(x / step) * step @ kernel)]
    assert errors[0] < errors[1] / 2
    assert not int8.int8_product(jnp.zeros((1, 256)), int8.quantized(jnp.asarray(kernel))).any()


@pytest.mark.parametrize(
    ("dtype", "quantize", "kernels", "tolerance"),
    [
        ("float32", False, "1", 1e-4),
        ("bfloat16", False, "1", 0.03),
        ("float32", True, "1", 0.08),
        pytest.param("bfloat16", False, "0", 0.03, marks=pytest.mark.slow),
        pytest.param("bfloat16", True, "0", 0.08, marks=pytest.mark.slow),
    ],
)
def test_a_cached_pass_against_numpy(dtype, quantize, kernels, tolerance, monkeypatch):
    monkeypatch.setenv("MDLM_KERNELS", kernels)
    exact = run_of("tied", **WIDE).model_config
    params = jax.jit(init_params, static_argnums=0)(exact, jax.random.key(0))
    config = dataclasses.replace(exact, dtype=dtype)
    narrow = {name: x.astype(dtype) for name, x in params.items()}
    model = with_params(config, for_sampling(config, narrow, quantize))
    clean, noisy = np.random.default_rng(0).integers(0, 6, (2, 12))
    batch = Batch.of(clean[None])

    def logits(model):
        return clean_pass(model, batch).denoiser(batch.query(noisy[None]), 12)[0]

    expected = dense_logits(with_params(exact, params), noisy, clean)[0]
    assert np.std(jax.jit(logits)(model) - expected) < tolerance * expected.std()
    text = jax.jit(logits).lower(model).as_text()
    assert bool(re.search("mdlm_products|xi8>.*-> tensor<[0-9x]*i32>", text)) >= quantize


def test_the_kernels_have_derivatives_and_can_be_mapped():
    config = run_of("full", **WIDE).model_config
    params = jax.jit(init_params, static_argnums=0)(config, jax.random.key(0))
    query = Batch.of(np.arange(6)[None]).query(np.arange(6)[None])
    embeddings = jax.random.normal(jax.random.key(1), (2, 1, 6, 192))

    @jax.jit
    def slopes(model):
        def score(x):
            return model(query._replace(embeddings=x), 6)[0, 0, 0]

        return jax.vmap(score)(embeddings), jax.grad(score)(embeddings[0])

    stored = with_params(config, for_sampling(config, dict(params)))
    for found, expected in zip(slopes(stored), slopes(with_params(config, params)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_planned_shapes_are_those_of_the_quantised_weights(tied):
    config = tiny("full", model__tied=tied).config
    shapes = abstract_params(config)
    weights = {name: jnp.ones(x.shape) for name, x in shapes.items()}
    planned, real = (for_sampling(config, x, quantize=True) for x in (shapes, weights))
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), planned, real)
    )
