"""The C++ kernels against NumPy."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import run_of, tiny
from scipy.linalg import hadamard
from scipy.special import softmax

from mdlm.core.cpu import cpu_flags
from mdlm.data.tokenizers import CharTokenizer
from mdlm.inference.language_model import LanguageModel
from mdlm.model import native
from mdlm.model.attention import CacheLayer
from mdlm.model.native import build
from mdlm.model.params import params_of, with_params
from mdlm.model.storage import for_sampling

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or "avx2" not in cpu_flags() or not shutil.which("c++"),
    reason="the kernels need an x86-64 CPU and a compiler",
)


@pytest.fixture(autouse=True)
def _built():
    assert native.available()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(("rows", "size"), [(1, 64), (5, 192), (20, 1088)])
def test_kernel_products(dtype, rows, size):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, size)).astype(np.float32)
    matrices = [jnp.asarray(rng.uniform(-127, 127, (n, size))).astype(dtype) for n in (4, 67, 1001)]
    scales = [
        jnp.asarray(rng.uniform(1, 2, len(m)), jnp.float32) for m in matrices if dtype == "int8"
    ]
    found = native.products(jnp.asarray(x), matrices, scales)

    if dtype == "int8":
        rotated = (x.reshape(rows, -1, 64) @ hadamard(64) / 8).reshape(x.shape)
        step = np.abs(rotated).max(axis=1, keepdims=True) / 127
        inputs = np.round(rotated / step) * step
    else:
        inputs = x.astype(jnp.dtype(dtype)).astype(np.float64)
    for index, matrix in enumerate(matrices):
        expected = inputs @ np.asarray(matrix, np.float64).T
        expected *= np.asarray(scales[index]) if scales else 1
        assert np.abs(found[index] - expected).max() < 1e-5 * np.abs(expected).max()
    alone = native.products(jnp.asarray(x[-1:]), matrices, scales)
    np.testing.assert_array_equal(alone[2][0], found[2][-1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_kernel_products_keep_nan_and_take_narrow_rows(dtype):
    rows, scales = jnp.ones((2, 64), jnp.bfloat16).at[0, 9].set(jnp.nan), [jnp.ones(4)]
    (found,) = native.products(rows, [jnp.eye(4, 64, dtype=dtype)], scales * (dtype == "int8"))
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1, 0], 8 if dtype == "int8" else 1, rtol=1e-6)


@pytest.mark.parametrize(("length", "heads", "width", "slots"), [(1, 6, 64, 37), (7, 2, 32, 3)])
def test_kernel_attention(length, heads, width, slots):
    rng = np.random.default_rng(0)
    q = 3 * rng.normal(size=(3, length, heads, width)).astype(np.float32)
    own, cache = (
        rng.normal(size=(2, layers, 3, 2, count, width)).astype(np.float32)
        for layers, count in [(1, length), (4, slots)]
    )
    masks = [np.tril(np.ones((3, length, length), bool)), rng.random((3, length, slots)) < 0.7]
    masks[1][0], masks[1][1, :, :2], masks[1][1, :, -5:] = False, False, False
    masks[0][0, -1] = False  # This query sees nothing, as padding does.
    layers = [CacheLayer(*map(jnp.asarray, x), jnp.int32(i)) for x, i in [(own, 0), (cache, 2)]]
    found = np.array(native.attend(jnp.asarray(q), layers, [*map(jnp.asarray, masks)]))

    keys, values = np.concatenate([own[:, 0], cache[:, 2]], axis=3).repeat(heads // 2, axis=2)
    scores = np.einsum("blhk,bhsk->bhls", np.float64(q), keys) / np.sqrt(width)
    scores = np.where(np.concatenate(masks, axis=2)[:, None], scores, -1e30)
    expected = np.einsum("bhls,bhsk->blhk", softmax(scores, axis=-1), values)
    assert np.isfinite(found).all()
    found[0, -1] = expected[0, -1]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("compiler", "note"), [("absent++", "install g++"), ("false", "failed")])
def test_without_a_compiler_there_is_one_note(compiler, note, monkeypatch, capsys):
    monkeypatch.setenv("CXX", compiler)
    assert not build._registered.__wrapped__()
    assert note in (err := capsys.readouterr().err) and err.count("\n") == 1


def test_kernel_means():
    x = np.random.default_rng(0).normal(size=(3, 5, 48)).astype(np.float32)
    np.testing.assert_allclose(native.means(jnp.asarray(x)), x.mean(-1, keepdims=True), atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif("avx512f" in cpu_flags(), reason="XLA takes the products of many rows")
def test_an_int8_row_has_the_same_bits_in_any_batch():
    shape = {"model__width": 192, "model__heads": 3, "model__kv_heads": 3, "model__mlp_width": 64}
    stacked, config = (
        tiny("ar", data__length=32, **shape),
        run_of("ar", data__length=32, **shape).config,
    )
    params = for_sampling(stacked.config, jax.tree.map(jnp.copy, params_of(stacked)), quantize=True)
    model = LanguageModel(with_params(stacked.config, params), CharTokenizer("abcd"), config)
    prompts = ["abcd"[i % 4 :] for i in range(4)]
    alone = model.generate(prompts, "ar", max_tokens=4, batch_size=1)
    crowded = model.generate(prompts * 4, "ar", max_tokens=4)[:4]
    assert [x.log_probs for x in alone] == [x.log_probs for x in crowded]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "-include SHIM", "-include SHIM -DNARROW"])
def test_each_instruction_set(flags):
    """This machine's own was tested above. These are AVX2, and an emulation of AVX-512."""
    shim = Path(__file__).parents[1] / "support/avx512.h"
    compiler = f"c++ -mno-avx512f {flags.replace('SHIM', str(shim))}"
    command = [sys.executable, "-m", "pytest", "-q", "-k", "test_kernel_", __file__]
    done = subprocess.run(
        command, env=os.environ | {"CXX": compiler}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
