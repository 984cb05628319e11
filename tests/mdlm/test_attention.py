"""Every way to attend against the dense one. Kernels are interpreted or lowered, never run."""

import dataclasses
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from models import run_of

from mdlm.model import attention
from mdlm.model.attention import chunked, flash, splash, triton
from mdlm.model.params import abstract_params, with_params
from mdlm.model.patterns import Pattern
from mdlm.parallel.mesh import make_mesh
from mdlm.sampling import Cache, Query
from mdlm.sampling.denoiser import Shadows

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
CONFIG = run_of("full").model_config


def pattern_of(name, length):
    """Of two rows. `name` lists its traits."""
    traits, slots = name.split(), np.tile(np.arange(length), (2, 1))
    present = slots >= 0
    if "right" in traits:
        present = slots < [[length], [length // 2 + 1]]
    if "holes" in traits:
        present = (slots >= [[0], [length // 2]]) & (slots % 7 != 3)
    query = Query.of(jnp.asarray(slots), jnp.asarray(present))
    if "documents" in traits:
        query = query._replace(documents=jnp.asarray(slots // [[length // 3], [length - 5]]))
    if "lookahead" in traits:
        query = query._replace(lookahead=jnp.array([[0], [9]]))
    if "shadows" in traits:
        shadow = jnp.asarray(slots >= length - 20)
        query = query._replace(
            positions=jnp.where(shadow, query.positions % 2, query.positions),
            present=query.present & ~shadow,
            shadows=Shadows(shadow, query.present & (slots % 5 > 0)),
        )
    if "noisy" in traits:
        cached = jnp.where(query.present, query.positions, -1)
        query = query._replace(cache=Cache(None, None, cached))
    if "ring" in traits:
        cached = jnp.tile(jnp.roll(jnp.arange(21).at[0].set(-1), 9), (2, 1))
        query = query._replace(positions=query.positions + 21, cache=Cache(None, None, cached))
    size = 1 if "causal" in traits else 6 if {"noisy", "clean"} & {*traits} else 0
    window = length // 3 if "window" in traits else length
    reach = jnp.array(5) if "local" in traits else jnp.array(2**30) if "global" in traits else None
    return Pattern(query, size, window, "noisy" not in traits, reach)


def inputs(pattern, width, dtype="float32"):
    rng, query = np.random.default_rng(0), pattern.query

    def normal(*shape):
        return jnp.asarray(rng.normal(size=(2, *shape, width)).astype(jnp.dtype(dtype)))

    def entries(source):
        return source and tuple(normal(2, source.positions.shape[1]) for _ in range(2))

    return normal(query.positions.shape[1], 4), entries(query), entries(query.cache)


def assert_as_dense(pattern, width=16, dtype="float32", wrap=lambda f: f, **settings):
    """In values and gradients, at the slots that are no padding."""
    query = pattern.query
    real = query.present | query.shadows.slots if query.shadows else query.present

    def run(config, *arrays):
        mixed, back = jax.vjp(wrap(lambda *x: attention.attend(*x, pattern, config)), *arrays)
        kept = real[..., None, None]
        return jnp.isfinite(mixed), mixed * kept, back(arrays[0][::-1] * kept)

    found, expected = (
        jax.jit(functools.partial(run, dataclasses.replace(CONFIG, **each)))(
            *inputs(pattern, width, dtype)
        )
        for each in (settings, {"attention": "dense"})
    )
    tolerance = 2e-5 if dtype == "float32" else 0.06
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), tolerance, tolerance)


@pytest.fixture
def on(monkeypatch):
    """Pretends to be on a platform, with small tiles. Returns the libraries that come to run."""
    ran, call, fused = set(), pallas.pallas_call, splash._fused
    library = jax.nn.dot_product_attention

    def noted(name, function):
        return lambda *x, **y: (jax.debug.callback(lambda: ran.add(name)), function(*x, **y))[1]

    def forced(function, **settings):
        return lambda *x, **y: function(*x, **y | settings)

    def pretend(platform):
        monkeypatch.setattr(attention, "_fusing_platform", lambda _: platform)
        monkeypatch.setattr(attention, "SHORT", 0)
        for module, tile in (chunked, 8), (triton, 16), (splash, 128):
            monkeypatch.setattr(module, "TILE", tile)
        monkeypatch.setattr(pallas, "pallas_call", forced(call, interpret=True))
        xla = forced(library, implementation="xla")
        monkeypatch.setattr(jax.nn, "dot_product_attention", noted("cudnn", xla))
        monkeypatch.setattr(splash, "_fused", noted("splash", fused))
        return ran

    return pretend


def test_shadows_see_what_the_protocol_says():
    pattern = pattern_of("holes shadows", 44)
    np.testing.assert_array_equal(pattern.own().mask(), pattern.query.attention_mask())


@pytest.mark.parametrize(
    ("name", "own", "cached"),
    [
        ("right", "1111 1111 1111 1111 1110 1110 1110 1110", None),
        ("causal window", "1000 1100 1110 0111 1000 1100 1110 0111", None),
        ("local", "1100 1110 0111 0011 1100 1110 0111 0011", None),
        ("noisy", "1000 0100 0010 0001 1000 0100 0010 0001", "0000 1000 1100 1110 " * 2),
        ("documents", "1100 1110 0111 0011 1111 1111 1111 1111", None),
    ],
)
def test_wholly_masked_tiles_are_skipped(name, own, cached):
    def live(sight):
        tiles = flash.live_tiles(jax.tree.map(lambda x: x.reshape(2, 4, 6), sight))
        rows = np.broadcast_to(tiles, (2, 4, 4)).reshape(8, 4).astype(int)
        return ["".join(map(str, row)) for row in rows]

    pattern = pattern_of(name, 24)
    assert live(pattern.own()) == own.split()
    assert not cached or live(pattern.cached()) == cached.split()


@pytest.mark.parametrize("platform", [None, "gpu"])
@pytest.mark.parametrize(
    "name",
    [
        "noisy window documents right",
        "holes shadows local",
        slow("clean window holes ring"),
        slow("lookahead documents"),
    ],
)
def test_tiles_give_the_dense_values_and_gradients(on, platform, name):
    ran = on(platform)
    assert_as_dense(pattern_of(name, 44))
    assert not ran


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("causal right", True),
        ("right", False),
        slow("global", True),
        slow("local", False),
        slow("causal holes", False),
        slow("causal window", False),
    ],
)
def test_cudnn_runs_only_where_it_is_exact(on, name, exact):
    ran = on("gpu")
    assert_as_dense(pattern_of(name, 44))
    assert ran == ({"cudnn"} if exact else set())


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("noisy window documents right", True),
        slow("holes", True),
        slow("local", True),
        slow("clean holes", False),
    ],
)
def test_splash_runs_only_where_it_is_exact(on, name, exact):
    ran = on("tpu")
    assert_as_dense(pattern_of(name, 256), width=64, local_reach=5 * (name == "local"))
    assert ran == ({"splash"} if exact else set())


@pytest.mark.parametrize("platform", [None, slow("gpu")])
def test_bfloat16_under_vmap_and_checkpoint(on, platform):
    def wrap(function):
        mapped = jax.vmap(jax.checkpoint(function))
        return lambda *x: mapped(*jax.tree.map(lambda x: jnp.stack([-x, x]), x))[1]

    on(platform)
    assert_as_dense(pattern_of("noisy holes", 44), dtype="bfloat16", wrap=wrap)


def test_memory_grows_with_the_length_and_not_its_square():
    def peak(length):
        def loss(arrays, query):
            return attention.attend(*arrays, Pattern(query, 6, length, False), CONFIG).sum()

        pattern = jax.eval_shape(lambda: pattern_of("noisy documents", length))
        arrays = jax.eval_shape(lambda: inputs(pattern, 16))
        compiled = jax.jit(jax.grad(loss)).lower(arrays, pattern.query).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert peak(8192) < min(8 * peak(1024), 8192**2)


def lowered(platform, kind, mesh=None, **fields):
    """The gradient of both passes of a model, mapped as guidance maps them."""
    fields |= {"model__head_width": 64, "model__dtype": "bfloat16", "model__remat": True}
    config = run_of(kind, data__length=768, **fields).model_config.on(mesh)

    def loss(params, tokens):
        model, query = with_params(config, params), Query.of(tokens, jnp.ones(tokens.shape, bool))
        cache = model.encode(query, None)[1] if config.block_size else None
        return model(query._replace(cache=cache), 1).sum()

    step = jax.jit(jax.grad(lambda params, x: jax.vmap(loss, (None, 0))(params, x).sum()))
    traced = step.trace(abstract_params(config), jax.ShapeDtypeStruct((2, 2, 768), jnp.int32))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def assert_kernels_lower(monkeypatch, platform, mesh=None):
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{cudnn}.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(attention, "_fusing_platform", lambda _: platform)
    if platform == "tpu":
        text = lowered("tpu", "hybrid", mesh)
        assert all(f"splash_mha_{name}" in text for name in ("fwd", "dq", "dkv"))
    else:
        text = lowered("cuda", "hybrid", mesh)
        assert all(f"attention_{name}" in text for name in ("mix", "d_queries", "d_entries"))
        assert not mesh or "fmhaSoftmaxBackward" in text


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_the_kernels_lower_for_their_platform(monkeypatch, platform):
    assert_kernels_lower(monkeypatch, platform)


def test_the_switch_turns_kernels_off(monkeypatch):
    monkeypatch.setattr(attention, "_fusing_platform", lambda _: "gpu")
    config, pattern = dataclasses.replace(CONFIG, attention="xla"), pattern_of("", 44)
    assert attention._kernel(inputs(pattern, 16)[0], pattern, config) is chunked.attend


@pytest.mark.slow
def test_a_mesh_changes_nothing():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True)


if __name__ == "__main__":  # With four devices.
    attention.SHORT, chunked.TILE = 0, 16
    for tensor in 2, 1:  # The two rows divide over the other devices, and then do not.
        mesh = make_mesh({"tensor": tensor}, dataclasses.asdict(CONFIG))
        assert_as_dense(pattern_of("noisy documents right", 44), mesh=mesh)
    for platform in "gpu", "tpu":
        mesh = make_mesh({"tensor": 2}, dataclasses.asdict(CONFIG))
        assert_kernels_lower(pytest.MonkeyPatch(), platform, mesh)
