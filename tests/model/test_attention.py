"""Every attention path against NumPy. Library kernels are interpreted, replaced or compiled."""

import dataclasses
import functools
import os
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas
from models import run_of, tiny
from scipy.special import softmax

from mdlm.core.errors import InputError
from mdlm.model import attention
from mdlm.model.attention import chunked, cudnn, splash
from mdlm.model.attention.parts import Part
from mdlm.model.params import abstract_params, params_of, with_params
from mdlm.model.patterns import Pattern
from mdlm.parallel.chips import simulated_devices
from mdlm.parallel.mesh import make_mesh
from mdlm.sampling import Cache, Query
from mdlm.sampling.denoiser import Shadows

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
CONFIG = run_of("full").model_config
PATHS = ["dense", "chunked", "cudnn_masked", "cudnn", "splash_masked", "splash"]


def pattern_of(name, length):
    """Of two rows. `name` lists its traits."""
    traits, slots = name.split(), np.tile(np.arange(length), (2, 1))
    present = slots >= 0
    if "right" in traits:
        present = slots < [[length], [length // 2 + 1]]
    if "left" in traits:  # As in sampling, the row is padded on both sides.
        present = (slots >= [[3], [length // 3]]) & (slots < [[length], [length - 7]])
    if "empty" in traits:
        present = present & [[True], [False]]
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


def sights_of(pattern):
    return [pattern.own(), pattern.cached()] if pattern.query.cache else [pattern.own()]


def true_mask(pattern):
    """Over the own slots and then the cache's, pair by pair."""
    query, size, window, clean, reach, _ = jax.device_get(pattern)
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


@pytest.fixture
def every_path(monkeypatch):
    """Allows all paths, with small tiles. Splash is interpreted, and XLA stands in for cuDNN."""
    pallas_call, xla_attention = pallas.pallas_call, jax.nn.dot_product_attention

    def stand_in(*arrays, **options):
        mixed = xla_attention(*arrays, **options | {"implementation": "xla"})
        lengths = options.get("key_value_seq_lengths", jnp.ones(1))
        return jnp.where(lengths[:, None, None, None] > 0, mixed, jnp.nan)  # As cuDNN can.

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(
        pallas, "pallas_call", lambda *x, **y: pallas_call(*x, **y | {"interpret": True})
    )
    monkeypatch.setattr(attention, "paths", lambda *_: PATHS)
    monkeypatch.setattr(chunked, "CPU_TILE", 8)
    monkeypatch.setattr(cudnn, "STRIP", 128)
    monkeypatch.setattr(splash, "TILE", 128)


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

    mask = jax.jit(
        lambda: jnp.concatenate([visibility.mask() for visibility in sights_of(pattern)], axis=2)
    )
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

    def live(visibility):
        tiles = jax.jit(lambda: chunked.live_tiles(jax.tree.map(in_tiles, visibility())))()
        rows = np.broadcast_to(tiles, (2, 4, 4)).reshape(8, 4).astype(int)
        return ["".join(map(str, row)) for row in rows]

    pattern = pattern_of(name, 24)
    assert live(pattern.own) == own.split()
    assert not cached or live(pattern.cached) == cached.split()


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize(
    ("path", "name", "length"),
    [
        ("chunked", "noisy window documents right", 44),
        ("chunked", "holes shadows local traced", 44),
        ("cudnn", "noisy window documents right", 140),
        ("splash", "holes shadows ring", 140),
        slow("chunked", "causal ring", 3),
        slow("cudnn", "left local traced", 44),
    ],
)
def test_values_and_gradients_match_numpy(path, name, length):
    assert_right(pattern_of(name, length), attention=path)


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize(
    ("path", "name", "length"),
    [
        ("cudnn", "left empty ring", 45),
        ("splash", "noisy window documents left", 160),
        slow("cudnn", "causal left", 45),
    ],
)
def test_fixed_masks_match_numpy_on_padded_rows(monkeypatch, path, name, length):
    for library in cudnn, splash:
        monkeypatch.setattr(library, "masked", lambda q, _: q)  # Wrong, if it runs.
    assert_right(pattern_of(name, length), attention=path, local_reach=5)


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize("path", ["chunked", slow("cudnn")])
def test_bfloat16_under_vmap_and_checkpoint(path):
    def wrap(function):
        mapped = jax.vmap(jax.checkpoint(function))
        return lambda *x: mapped(*jax.tree.map(lambda x: jnp.stack([-x, x]), x))[1]

    assert_right(pattern_of("clean holes", 44), dtype="bfloat16", wrap=wrap, attention=path)


def takes_fixed_mask(monkeypatch, library, pattern):
    """A kernel of ones stands in for the fixed masks, and one of zeros for the explicit mask."""
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, **__: q + 1)
    monkeypatch.setattr(splash, "_fused", lambda _, q, __: q + 1)
    monkeypatch.setattr(library, "masked", lambda q, _: q)
    kernel = cudnn.kernel(pattern) if library is cudnn else splash.kernel(pattern, local_reach=5)
    parts = []
    for visibility in sights_of(pattern):
        entries = jnp.zeros((2, 1, visibility.keys.present.shape[1], 1))
        parts.append(Part(entries, entries, visibility))
    return kernel(jnp.zeros((*pattern.query.positions.shape, 1, 1)), parts).all()


@pytest.mark.parametrize(
    ("name", "libraries"),
    [
        ("left", [cudnn, splash]),
        ("causal holes", [cudnn, splash]),
        ("causal window left", [splash]),
        ("documents", [splash]),
        ("global traced left", [cudnn, splash]),
        ("local", [splash]),
        ("lookahead", []),
        ("shadows", []),
        ("ring", [cudnn]),
        ("causal ring", []),
    ],
)
def test_a_fixed_mask_is_taken_only_where_it_is_exact(monkeypatch, name, libraries):
    pattern, both = pattern_of(name, 33), (cudnn, splash)
    taken = jax.jit(lambda: [takes_fixed_mask(monkeypatch, each, pattern) for each in both])()
    assert taken == [each in libraries for each in both]


def test_mapped_calls_take_one_kernel_together(monkeypatch):
    def taken(reach):
        return takes_fixed_mask(monkeypatch, cudnn, pattern._replace(reach=reach))

    pattern = pattern_of("", 8)
    assert jax.jit(jax.vmap(taken))(np.array([2**30, 2])).tolist() == [False, False]


def chosen(monkeypatch, device, shape, keys, dtype="bfloat16", **settings):
    platform, kind = device.split(" ", 1)
    device = SimpleNamespace(platform=platform, device_kind=kind, compute_capability=kind)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    return attention.choose_path(shape, keys, dtype, dataclasses.replace(CONFIG, **settings))


@pytest.mark.parametrize(
    ("device", "dtype", "width", "path"),
    [
        ("gpu 8.0", "bfloat16", 80, "cudnn"),
        ("gpu 10.0", "bfloat16", 64, "cudnn"),
        ("gpu 9.0", "bfloat16", 256, "chunked"),
        ("gpu 9.0", "float32", 64, "chunked"),
        ("gpu 7.5", "bfloat16", 64, "chunked"),
        ("gpu gfx942", "bfloat16", 64, "chunked"),
        ("tpu TPU v5 lite", "float32", 32, "splash"),
        ("tpu TPU v3", "bfloat16", 64, "chunked"),
        ("cpu cpu", "bfloat16", 64, "chunked"),
    ],
)
def test_long_rows_take_the_best_path_that_the_device_has(monkeypatch, device, dtype, width, path):
    assert chosen(monkeypatch, device, (1, 513, 1, width), 513, dtype) == path


@pytest.mark.parametrize(
    ("device", "length", "keys", "path"),
    [
        ("gpu 9.0", 256, 512, "dense"),
        ("gpu 9.0", 256, 513, "cudnn"),
        ("gpu 9.0", 32, 8192, "dense"),  # Its scores are as many as the numbers in its keys.
        ("gpu 9.0", 33, 8192, "cudnn"),
        ("cpu cpu", 256, 513, "dense"),
    ],
)
def test_an_accelerator_limits_the_size_of_dense_scores(monkeypatch, device, length, keys, path):
    assert chosen(monkeypatch, device, (32, length, 32, 128), keys, kv_heads=8) == path


@pytest.mark.parametrize(
    ("variable", "field", "length", "path"),
    [
        ("xla", "", 512, "dense"),
        ("xla", "", 513, "chunked"),
        ("cudnn_masked", "", 8, "cudnn_masked"),
        ("chunked", "dense", 513, "dense"),
    ],
)
def test_a_setting_forces_a_path(monkeypatch, variable, field, length, path):
    monkeypatch.setenv("MDLM_ATTENTION", variable)
    assert chosen(monkeypatch, "gpu 9.0", (1, length, 1, 64), length, attention=field) == path


def test_a_path_that_the_device_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("MDLM_ATTENTION", "cudnn")
    with pytest.raises(InputError, match=r"'cudnn' cannot run .* auto, xla, dense, chunked$"):
        chosen(monkeypatch, "cpu cpu", (1, 8, 1, 64), 8)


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
@pytest.mark.usefixtures("every_path")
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


def traced_attention(name, path, sharding=None, mesh=None):
    """The gradient of a call of 1,312 slots, which `vmap` maps as guidance does."""
    pattern = pattern_of(name, 1312)
    config = dataclasses.replace(CONFIG, attention=path, mesh=mesh)
    pattern = pattern._replace(query=jax.device_get(pattern.query))
    q, k = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)
        for shape in ((3, 2, 1312, 4, 80), (3, 2, 2, 1312, 80))
    )

    def total(arrays, query):
        attend = functools.partial(attention.attend, pattern=pattern._replace(query=query))
        return jax.vmap(functools.partial(attend, config=config))(*arrays).sum()

    arrays = q, (k, k), (k, k) if pattern.query.cache else None
    return jax.jit(jax.grad(total)).trace(arrays, pattern.query)


EVERY_RULE = "noisy holes shadows documents lookahead local traced"


@pytest.mark.slow
def test_splash_lowers_for_a_tpu_with_every_rule_of_a_pattern(monkeypatch):
    monkeypatch.setattr(attention, "paths", lambda *_: PATHS)
    text = traced_attention(EVERY_RULE, "splash").lower(lowering_platforms=("tpu",)).as_text()
    assert "splash_mha_dkv" in text


@pytest.mark.slow
def test_on_a_mesh_values_are_right_and_kernels_compile():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True)


def check_values_on_a_mesh():
    for tensor in 2, 1:  # The two rows divide over the other devices, and then do not.
        mesh = make_mesh({"tensor": tensor}, dataclasses.asdict(CONFIG))
        assert_right(pattern_of("documents right", 44), mesh=mesh, attention="chunked")


def check_splash_lowers_on_a_mesh():
    mesh = make_mesh({"tensor": 2}, dataclasses.asdict(CONFIG))
    traced = traced_gradient("block", 1312, mesh, model__dtype="bfloat16", model__remat=True)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "1312x1312" not in text
    assert "1408x1408" not in text
    for name in [
        "fwd_residuals",
        "fwd_segmented",
        "dq_no",
        "dq_segmented",
        "dkv_no",
        "dkv_segmented",
    ]:
        assert f"splash_mha_{name}" in text


def check_cudnn_compiles_for_h100s():
    """XLA compiles all but cuDNN's own kernels. After 0.10 it needs a device for those calls."""
    library = "jax._src.cudnn.fused_attention_stablehlo"
    pytest.MonkeyPatch().setattr(f"{library}.check_cudnn_version", lambda: 91000)
    chips = simulated_devices("h100", 4)
    mesh = make_mesh({"tensor": 2}, dataclasses.asdict(CONFIG), devices=chips)
    everywhere = jax.NamedSharding(mesh, jax.P())
    for name, call in ("left", "Softmax"), (EVERY_RULE, "ScaleBiasSoftmax"):
        program = traced_attention(name, "cudnn", everywhere, mesh).lower()
        if metadata.version("jaxlib").startswith("0.10."):
            program = program.compile()
        assert f"fmha{call}Backward" in program.as_text()


if __name__ == "__main__":  # With four devices.
    attention.paths, chunked.CPU_TILE = lambda *_: PATHS, 16
    check_values_on_a_mesh()
    check_splash_lowers_on_a_mesh()
    check_cudnn_compiles_for_h100s()
