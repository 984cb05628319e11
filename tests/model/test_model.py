import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

from mdlm.model.config import ModelConfig
from mdlm.model.params import init_params, with_params
from mdlm.sampling import Query
from mdlm.sampling.calls import Canvas, call_model
from mdlm.sampling.rule import Probe, Shown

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


def test_padding_is_not_attended_to_and_shifts_no_position(params):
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


@pytest.mark.parametrize("layers", [1, 2])
def test_shadows_leave_real_logits_alone_and_on_one_layer_equal_a_second_pass(params, layers):
    params = {name: x[:layers] if name.startswith("layers") else x for name, x in params.items()}
    model = with_params(dataclasses.replace(CONFIG, layers=layers, history=True), params)
    tokens, unanchored = jnp.array([TOKENS]), jnp.array([[0, 1, 1, 1, 0]], bool)
    canvas, memory = Canvas(tokens, tokens >= 0, unanchored), model.table[tokens[:, ::-1]]
    memory = memory.at[0, jnp.array([1, 3])].set(0)  # The second pass keeps a mask's own history.
    probe = Probe(unanchored, unanchored, jnp.array([True]))
    with jax.default_matmul_precision("highest"):
        shadow, second = (
            call_model(model, canvas, memory, Shown(tokens), [probe], index, 4, unanchored.sum(1))
            for index in (0, None)
        )
    np.testing.assert_allclose(shadow.hidden, second.hidden, atol=1e-5)
    gap = np.abs(shadow.probed[0] - second.probed[0])[unanchored].max()
    assert gap < 1e-5 if layers == 1 else gap > 1e-3  # Deeper, anchors pass candidates on.
    assert (shadow.passes, shadow.positions, second.passes, second.positions) == (1, 8, 2, 10)


def test_the_history_embedding():
    shape = {"width": 2, "heads": 1, "kv_heads": 1, "position_features": ()}
    config = dataclasses.replace(CONFIG, **shape, history=True, history_decay=0.5)
    model = with_params(
        config, init_params(config, jax.random.key(0)) | {"embedding": jnp.eye(7, 2)}
    )
    first, second = jnp.array([[0]]), jnp.array([[1]])
    memory = model.remember(jnp.zeros((1, 1, 2)), first)
    np.testing.assert_allclose(
        (model.table[second] + memory)[0, 0], [0.270151, 0.579265], atol=1e-5
    )
    fed = model.embed(Query.of(second, second >= 0)._replace(memory=memory))
    np.testing.assert_allclose(fed[0, 0], [0.597737, 1.281683], atol=1e-5)
