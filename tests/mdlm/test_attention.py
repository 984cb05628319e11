"""Every way to attend against NumPy. Kernels are interpreted or lowered, never run."""

import dataclasses
import functools
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from models import run_of, tiny
from scipy.special import softmax

from mdlm.model import attention
from mdlm.model.attention import chunked, cudnn, flash, splash, static_splash, triton
from mdlm.model.params import abstract_params, params_of, with_params
from mdlm.model.patterns import Pattern
from mdlm.parallel.mesh import make_mesh
from mdlm.sampling import Cache, Query
from mdlm.sampling.denoiser import Shadows

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
CONFIG = run_of("full").model_config
TARGETS = {"gpu": "cuda", "tpu": "tpu"}


def pattern_of(name, length):
    """Of two rows. `name` lists its traits."""
    traits, slots = name.split(), np.tile(np.arange(length), (2, 1))
    present = slots >= 0
    if "right" in traits:
        present = slots < [[length], [length // 2 + 1]]
    if "holes" in traits:
        present = (slots >= [[0], [length // 2]]) & (slots % 7 != 3)
    query = Query(slots, np.maximum(present.cumsum(1) - 1, 0), present)
    if "documents" in traits:
        query = query._replace(documents=slots // [[length // 3], [length - 5]])
    if "lookahead" in traits:
        query = query._replace(lookahead=np.array([[0], [9]]))
    if "shadows" in traits:
        shadow = slots >= length - 8
        query = query._replace(
            positions=np.where(shadow, slots % 8, query.positions),
            present=present & ~shadow,
            shadows=Shadows(shadow, present & (slots % 5 > 0)),
        )
    if "noisy" in traits:
        query = query._replace(cache=Cache(None, None, np.where(present, query.positions, -1)))
    if "ring" in traits:
        cached = np.tile(np.roll([-1, *range(1, 21)], 9), (2, 1))
        query = query._replace(positions=query.positions + 21, cache=Cache(None, None, cached))
    size = 1 if "causal" in traits else 6 if {"noisy", "clean"} & {*traits} else 0
    window = length // 3 if "window" in traits else length
    reach = 5 if "local" in traits else 2**30 if "global" in traits else None
    reach = jax.device_put(reach) if "traced" in traits else reach
    return Pattern(jax.device_put(query), size, window, "noisy" not in traits, reach)


def true_mask(pattern):
    """Over the own slots and then the cache's, pair by pair."""
    query, size, window, clean, reach = jax.device_get(pattern)
    cached = query.cache.positions if query.cache else query.positions[:, :0]
    keys, length = np.hstack([query.positions, cached]), query.positions.shape[1]

    def sees(row, i, j):
        here, there, first = query.positions[row, i], keys[row, j], query.positions[row, 0]
        own = j < length
        if own and query.shadows and query.shadows.slots[row, i]:
            rules = [query.shadows.see[row, j], not (query.present[row, j] and there == here)]
        else:
            rules = [query.present[row, j] if own else there >= 0]
        if size:
            block, its_block = (here - first) // size, (there - first) // size
            rules.append(there >= first + (block + 1) * size - window)
            if clean:
                rules.append(its_block <= block if own else there < first)
            else:
                rules.append(its_block == block if own else its_block < block)
        if query.documents is not None:
            rules.append(query.documents[row, i] == query.documents[row, j % length])
        if query.lookahead is not None:
            rules.append(there - here <= query.lookahead[row, 0])
        return all(rules) and (reach is None or abs(there - here) <= reach)

    return np.fromfunction(np.vectorize(sees), (2, length, keys.shape[1]), dtype=int)


def true_attention(mask, d_mixed, q, *entries):
    """The output, and the gradients of the queries and of each part's keys and values."""
    k, v = (np.concatenate(x, 2).astype(float).repeat(2, 1) for x in zip(*entries, strict=True))
    q, d_mixed, scale = *(x.astype(float).swapaxes(1, 2) for x in (q, d_mixed)), q.shape[3] ** -0.5
    weights = softmax(np.where(mask[:, None], scale * q @ k.mT, -1e30), axis=-1)
    d_weights = d_mixed @ v.mT
    d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    d_k, d_v = (x[:, ::2] + x[:, 1::2] for x in (d_scores.mT @ q, weights.mT @ d_mixed))
    by_part = zip(*(np.split(x, [q.shape[2]], axis=2) for x in (d_k, d_v)), strict=True)
    return (weights @ v).swapaxes(1, 2), (d_scores @ k).swapaxes(1, 2), [*by_part][: len(entries)]


def assert_right(pattern, width=12, dtype="float32", wrap=lambda f: f, **settings):
    """In values and gradients, at the slots that are no padding."""
    rng, query = np.random.default_rng(0), jax.device_get(pattern.query)
    config = dataclasses.replace(CONFIG, **settings)
    real = (query.present | (query.shadows.slots if query.shadows else False))[..., None, None]

    def normal(*shape):
        return rng.normal(size=(2, *shape, width)).astype(jnp.dtype(dtype))

    def attend(q, own, cached=None):
        return attention.attend(q, own, cached, pattern, config)

    @jax.jit
    def run(d_mixed, *arrays):
        mixed, back = jax.vjp(wrap(attend), *arrays)
        return mixed * real, back(d_mixed)  # What is not finite stays so.

    lengths = [source.positions.shape[1] for source in (query, query.cache) if source]
    arrays = [normal(lengths[0], 4) * real, normal(lengths[0], 4)]
    arrays += [(normal(2, length), normal(2, length)) for length in lengths]
    mixed, *gradients = true_attention(true_mask(pattern), *arrays)
    tolerance = 2e-5 if dtype == "float32" else 0.05
    found, expected = map(jax.tree.leaves, (run(*arrays), (mixed * real, gradients)))
    for ours, true in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        np.testing.assert_allclose(np.float32(ours), true, tolerance, tolerance)


def pretend(monkeypatch, platform):
    best = {None: "chunked", "gpu": "cudnn", "tpu": "static_splash"}[platform]
    monkeypatch.setattr(attention, "paths", lambda *_: ["dense", "chunked", best])


@pytest.fixture
def on(monkeypatch):
    """Pretends to be on a platform, with small tiles. XLA stands in for cuDNN."""

    def force(module, name, **settings):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, **y: function(*x, **y | settings))

    force(pallas, "pallas_call", interpret=True)
    force(jax.nn, "dot_product_attention", implementation="xla")
    monkeypatch.setattr(attention, "SHORT", 0)
    for module, tile in (chunked, 8), (triton, 16), (splash, 128):
        monkeypatch.setattr(module, "TILE", tile)
    return functools.partial(pretend, monkeypatch)


@pytest.mark.parametrize(
    "name",
    [
        "holes shadows",
        "causal window ring",
        "clean window holes",
        "noisy ring local",
        "noisy window documents right",
        "lookahead documents local traced",
    ],
)
def test_a_pattern_follows_its_rules(name):
    pattern = pattern_of(name, 24)

    @jax.jit
    def mask():
        sights = [pattern.own(), pattern.cached()] if pattern.query.cache else [pattern.own()]
        return jnp.concatenate([sight.mask() for sight in sights], axis=2)

    np.testing.assert_array_equal(mask(), true_mask(pattern))


@pytest.mark.parametrize("name", ["holes", "holes shadows"])
def test_foreign_models_get_the_same_mask(name):
    pattern = pattern_of(name, 24)
    ours, theirs = jax.jit(lambda: (pattern.own().mask(), pattern.query.attention_mask()))()
    np.testing.assert_array_equal(ours, theirs)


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
    def in_tiles(x):
        return x.reshape(2, 4, 6)

    def live(sight):
        tiles = jax.jit(lambda: flash.live_tiles(jax.tree.map(in_tiles, sight())))()
        rows = np.broadcast_to(tiles, (2, 4, 4)).reshape(8, 4).astype(int)
        return ["".join(map(str, row)) for row in rows]

    pattern = pattern_of(name, 24)
    assert live(pattern.own) == own.split()
    assert not cached or live(pattern.cached) == cached.split()


@pytest.mark.parametrize(
    ("platform", "name"),
    [
        (None, "noisy window documents right"),
        (None, "holes shadows local traced"),
        ("gpu", "noisy window documents right"),
        slow("gpu", "causal right"),
        ("tpu", "holes shadows ring"),
        slow(None, "clean window holes ring"),
        slow("gpu", "holes shadows lookahead ring"),
        slow("gpu", "global traced"),
    ],
)
def test_values_and_gradients(on, platform, name):
    on(platform)
    assert_right(pattern_of(name, 140 if platform == "tpu" else 44))


@pytest.mark.parametrize("name", ["noisy window documents right", slow("local traced")])
def test_static_splash_values_and_gradients(on, monkeypatch, name):
    on("tpu")
    monkeypatch.setattr(splash, "attend", lambda q, _: q)  # Wrong, if it runs.
    assert_right(pattern_of(name, 256), local_reach=5)


@pytest.mark.parametrize("platform", [None, slow("gpu")])
def test_bfloat16_under_vmap_and_checkpoint(on, platform):
    def wrap(function):
        mapped = jax.vmap(jax.checkpoint(function))
        return lambda *x: mapped(*jax.tree.map(lambda x: jnp.stack([-x, x]), x))[1]

    on(platform)
    assert_right(pattern_of("clean holes", 44), dtype="bfloat16", wrap=wrap)


def takes_fixed_mask(monkeypatch, library, pattern):
    """A kernel of ones stands in for the library, and one of zeros for the general kernel."""
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, **__: q + 1)
    monkeypatch.setattr(static_splash, "_fused", lambda _, q, __: q + 1)
    before = functools.partial(library.before, lambda q, _: q, pattern)
    kernel = before() if library is cudnn else before(local_reach=5)
    sights = [pattern.own(), pattern.cached()] if pattern.query.cache else [pattern.own()]
    q = jnp.zeros((*pattern.query.positions.shape, 1, 1))
    return kernel(q, [flash.Part(q, q, sight) for sight in sights]).all()


@pytest.mark.parametrize(
    ("name", "length", "libraries"),
    [
        ("", 128, [cudnn, static_splash]),
        ("", 130, [cudnn]),
        ("", 129, []),
        ("causal right", 128, [cudnn, static_splash]),
        ("causal window", 128, [static_splash]),
        ("causal holes", 128, []),
        ("holes", 128, [static_splash]),
        ("documents", 128, [static_splash]),
        ("global traced", 128, [cudnn, static_splash]),
        ("local", 128, [static_splash]),
        ("lookahead", 128, []),
        ("shadows", 128, []),
        ("ring", 128, []),
    ],
)
def test_a_fixed_mask_is_taken_only_where_it_is_exact(monkeypatch, name, length, libraries):
    pattern, both = pattern_of(name, length), (cudnn, static_splash)
    taken = jax.jit(lambda: [takes_fixed_mask(monkeypatch, each, pattern) for each in both])()
    assert taken == [each in libraries for each in both]


def test_mapped_calls_take_one_kernel_together(monkeypatch):
    def taken(query):
        return takes_fixed_mask(monkeypatch, cudnn, Pattern(query, 0, 8, True))

    queries = jax.tree.map(lambda *x: np.stack(x), *(pattern_of(n, 8).query for n in ("", "right")))
    assert jax.jit(jax.vmap(taken))(queries).tolist() == [False, False]


@pytest.mark.parametrize(
    ("device", "dtype", "width", "setting", "fused_width"),
    [
        ("gpu 8.0", "bfloat16", 80, "auto", 128),
        ("gpu 10.0", "bfloat16", 64, "auto", 64),
        ("gpu 9.0", "bfloat16", 64, "xla", None),
        ("gpu 9.0", "bfloat16", 256, "auto", None),
        ("gpu 9.0", "float32", 64, "auto", None),
        ("gpu 7.5", "bfloat16", 64, "auto", None),
        ("gpu gfx942", "bfloat16", 64, "auto", None),
        ("tpu TPU v5 lite", "float32", 32, "auto", 64),
        ("tpu TPU v3", "bfloat16", 64, "auto", None),
        ("cpu cpu", "bfloat16", 64, "auto", None),
    ],
)
def test_the_choice_of_a_kernel(monkeypatch, device, dtype, width, setting, fused_width):
    monkeypatch.setenv("MDLM_ATTENTION", setting)
    platform, kind = device.split(" ", 1)
    device = SimpleNamespace(platform=platform, device_kind=kind, compute_capability=kind)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    name = attention._path(jnp.zeros((1, 513, 1, width), dtype), CONFIG)
    assert (name == "chunked") == (not fused_width)


def gradient(config):
    """Of both passes of a model, mapped as guidance maps them."""

    def loss(params, tokens):
        model, query = with_params(config, params), Query.of(tokens, tokens > 0)
        cache = model.encode(query, None)[1] if config.block_size else None
        logits = model(query._replace(cache=cache), tokens.shape[1])
        return (logits * query.present[..., None]).mean()

    return jax.jit(jax.grad(lambda params, x: jax.vmap(loss, (None, 0))(params, x).sum()))


def traced_gradient(kind, length, mesh=None, **fields):
    config = run_of(kind, data__length=length, **fields).model_config.on(mesh)
    tokens = jax.ShapeDtypeStruct((2, 2, length), jnp.int32)
    return gradient(config).trace(abstract_params(config), tokens)


@pytest.mark.slow
@pytest.mark.usefixtures("on")
def test_a_model_learns_the_same_by_tiles():
    model, tokens = tiny("block"), np.random.default_rng(0).integers(4, size=(2, 2, 20))
    config = dataclasses.replace(model.config, remat=True, local_reach=3, global_every=2)
    tiled, dense = (
        gradient(dataclasses.replace(config, attention=way))(params_of(model), tokens)
        for way in ("chunked", "dense")
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), tiled, dense)


@pytest.mark.slow
def test_memory_grows_with_the_length_and_not_its_square():
    def peak(length):
        compiled = traced_gradient("full", length).lower().compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert peak(8192) < min(8.5 * peak(1024), 4 * 8192**2)  # A byte for each pair of four rows.


def assert_kernels_lower(monkeypatch, platform, kind, mesh=None):
    library = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{library}.check_cudnn_version", lambda: 91000)
    pretend(monkeypatch, platform)
    traced = traced_gradient(kind, 1536, mesh, model__dtype="bfloat16", model__remat=True)
    text = traced.lower(lowering_platforms=(TARGETS[platform],)).as_text()
    assert "1536x1536" not in text
    if platform == "tpu":
        names = [
            "fwd_residuals",
            "fwd_segmented",
            "dq_no",
            "dq_segmented",
            "dkv_no",
            "dkv_segmented",
        ]
        assert all(f"splash_mha_{name}" in text for name in names)
    else:
        assert all(f"attention_{name}" in text for name in ("mix", "d_queries", "d_entries"))
        assert not mesh or "fmhaSoftmaxBackward" in text  # Only here is the call written out.


@pytest.mark.slow
def test_the_gpu_kernels_lower_without_a_mesh(monkeypatch):
    assert_kernels_lower(monkeypatch, "gpu", "hybrid")


@pytest.mark.slow
@pytest.mark.parametrize("platform", TARGETS)
def test_every_rule_of_a_pattern_lowers(monkeypatch, platform):
    pretend(monkeypatch, platform)
    pattern = pattern_of("noisy holes shadows documents lookahead local traced", 601)
    q, k = (jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in ((2, 601, 4, 80), (2, 2, 601, 80)))
    step = jax.grad(lambda x: attention.attend(*x, pattern, CONFIG).sum())
    lowered = (
        jax.jit(step).trace((q, (k, k), (k, k))).lower(lowering_platforms=(TARGETS[platform],))
    )
    assert {"gpu": "attention_d_entries", "tpu": "splash_mha_dkv"}[platform] in lowered.as_text()


@pytest.mark.slow
def test_on_a_mesh_values_are_right_and_kernels_lower():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True)


if __name__ == "__main__":  # With four devices.
    attention.SHORT, chunked.TILE = 0, 16
    for tensor in 2, 1:  # The two rows divide over the other devices, and then do not.
        mesh = make_mesh({"tensor": tensor}, dataclasses.asdict(CONFIG))
        assert_right(pattern_of("documents right", 44), mesh=mesh)
    mesh = make_mesh({"tensor": 2}, dataclasses.asdict(CONFIG))
    for platform, kind in ("gpu", "full"), ("tpu", "block"):
        assert_kernels_lower(pytest.MonkeyPatch(), platform, kind, mesh)
