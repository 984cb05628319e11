import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

from mdlm.model.params import init_params, with_params
from mdlm.model.transformer import ModelConfig
from mdlm.sampling import Query

CONFIG = ModelConfig(
    vocab_size=7,
    mask_id=6,
    width=16,
    layers=2,
    heads=4,
    kv_heads=2,
    mlp_width=24,
    rope_base=100.0,
    position_features=tuple((i % 2, 2 + i // 2) for i in range(5)),
    dtype="float32",
    remat=False,
    unroll=False,
)
TOKENS = [3, 6, 0, 6, 5]


@pytest.fixture(scope="module")
def params():
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: init_params(CONFIG, jax.random.key(0)))
    return {name: jnp.array(rng.normal(0, 0.4, x.shape), jnp.float32) for name, x in shapes.items()}


@jax.jit(static_argnums=0)
def logits(config, params, tokens, present=None):
    tokens = jnp.array([tokens])
    present = tokens >= 0 if present is None else jnp.array([present], bool)
    with jax.default_matmul_precision("highest"):
        return with_params(config, params)(Query.of(tokens, present), tokens.shape[1])[0]


def numpy_logits(params):
    w = {name: np.asarray(value, np.float64) for name, value in params.items()}

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale

    def rope(x):
        turned = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(range(5), [1, 100**-0.5]))
        return np.hstack([turned.real, turned.imag])

    x = w["embedding"][TOKENS] + w["features"][np.array(CONFIG.position_features)].sum(1)
    for i in range(2):
        layer = {name.split(".")[1]: value[i] for name, value in w.items() if "layers" in name}
        h = norm(x, layer["attention_norm"])
        q, k, v = ((h @ layer[name]).reshape(5, -1, 4) for name in ("query", "key", "value"))
        heads = [
            softmax(rope(q[:, j]) @ rope(k[:, j // 2]).T / 2, axis=1) @ v[:, j // 2]
            for j in range(4)
        ]
        x = x + np.hstack(heads) @ layer["output"]
        h = norm(x, layer["mlp_norm"])
        gate = h @ layer["gate"]
        x = x + (gate * expit(gate) * (h @ layer["up"])) @ layer["down"]
    return norm(x, w["norm.scale"]) @ w["head"]


def test_logits_equal_a_numpy_forward_pass(params):
    np.testing.assert_allclose(logits(CONFIG, params, TOKENS), numpy_logits(params), atol=1e-5)


def test_s3_t9_padding_is_not_attended_to_and_shifts_no_position(params):
    padded = logits(CONFIG, params, [1, 2, *TOKENS, 4], [0, 0, 1, 1, 1, 1, 1, 0])
    np.testing.assert_allclose(padded[2:7], numpy_logits(params), atol=1e-5)
    assert np.isfinite(logits(CONFIG, params, TOKENS, [0] * 5)).all()


def test_bfloat16_computes_narrowly_and_gives_float32_logits(params):
    narrow = logits(dataclasses.replace(CONFIG, dtype="bfloat16"), params, TOKENS)
    assert narrow.dtype == jnp.float32
    assert 1e-4 < np.abs(narrow - numpy_logits(params)).max() < 0.1


@pytest.mark.parametrize("option", ["remat", "unroll"])
def test_memory_and_speed_options_keep_the_gradient(params, option):
    plain, other = (
        jax.grad(lambda p, config=config: logits(config, p, TOKENS).std())(params)
        for config in (CONFIG, dataclasses.replace(CONFIG, **{option: True}))
    )
    for name in params:
        assert np.abs(plain[name]).max() > 0
        np.testing.assert_allclose(other[name], plain[name], atol=1e-6)
