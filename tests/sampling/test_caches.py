"""Exact and approximate caches, and the causal loop, on transformers with random weights."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import EOS, MASK, dense_logits, tiny
from scipy.special import softmax

from mdlm.inference.samplers import resolve_sampler
from mdlm.sampling import Canvas, Stops, decode
from mdlm.sampling.loop import Job, frames, stream

PROMPTS = [list(np.random.default_rng(n).integers(0, 4, n)) for n in (*range(10), 17)]
slow = pytest.mark.slow


def slowly(*values):
    return [pytest.param(value, marks=slow) for value in values]


def arguments(model, spec, prompts=PROMPTS, new=13, stops=None, **settings):
    """Prompts that end in one slot, and `new` masks after each."""
    new = np.broadcast_to(new, len(prompts))
    tokens = np.full((len(prompts), 20 + 24), -1)
    for row, prompt, count in zip(tokens, prompts, new, strict=True):
        row[20 - len(prompt) : 20 + count] = [*prompt, *[MASK] * count]
    canvas = Canvas(*map(jnp.array, (tokens.clip(0), tokens >= 0, tokens[:, 20:] == MASK)))
    keys = jax.vmap(jax.random.key)(jnp.array([len(prompt) for prompt in prompts]))
    sampler = resolve_sampler(spec, {}, settings)
    return model, sampler, canvas, keys, stops or Stops.build(6), jnp.zeros(6, bool)


def run(*args, **options):
    return jax.device_get(decode(*arguments(*args, **options)))


def texts(decoded):
    return [row[kept].tolist() for row, kept in zip(decoded.tokens, decoded.kept, strict=True)]


def surest_first(model, prompt, new):
    """One token a pass, from the dense training layout and without a cache."""
    row = np.array([*prompt, *[MASK] * new], int)
    while (masks := np.flatnonzero(row == MASK)).size:
        masks = masks[masks // 4 == masks[0] // 4]
        probs = softmax(dense_logits(model, row, row)[0][masks, :MASK], axis=1)
        surest = probs.max(axis=1).argmax()
        row[masks[surest]] = probs[surest].argmax()
    return row[len(prompt) :].tolist()


@pytest.mark.parametrize("kind", ["block", "separate", *slowly("tied", "hybrid")])
def test_cached_decoding_equals_numpy_for_any_prompt_and_past_the_window(kind):
    model = tiny(kind)
    decoded = run(model, "confidence")
    # With no prompt, the first masks are all alike, and rounding breaks their tie.
    assert texts(decoded)[1:] == [surest_first(model, prompt, 13) for prompt in PROMPTS[1:]]
    assert len(set(decoded.tokens[:, :13].flat)) > 1
    for prompt, passes in zip(PROMPTS, decoded.passes, strict=True):
        prefill, later_blocks = len(prompt) >= 4, (len(prompt) % 4 + 12) // 4
        assert passes == 13 + prefill + later_blocks


PAIRS = [("reflect", "less+asrd+reflect"), ("gemma", "gemma"), ("separate", "less+asrd:pass")]
PAIRS += [("tied", "wino"), ("tied", "remdm+revise")]


@slow
@pytest.mark.parametrize(("kind", "spec"), PAIRS)
def test_every_sampler_writes_the_same_with_and_without_the_cache(kind, spec):
    settings = {"temperature": 0.7, "steps": 40 * ("remdm" in spec)}
    cached, plain = (run(tiny(kind), spec, cache=c, **settings) for c in ("auto", "off"))
    assert texts(cached) == texts(plain)
    assert (cached.tokens[:, :13] < MASK).all()
    assert cached.positions.sum() < plain.positions.sum()


@pytest.mark.parametrize(
    ("kind", "spec", "cache"),
    [("block", "confidence", "auto"), pytest.param("full", "threshold", "prefix", marks=slow)],
)
def test_rows_that_finish_at_different_times_are_as_they_are_alone(kind, spec, cache):
    stops = Stops.build(6, [EOS], [b"bab", b"cc"], [b"a", b"b", b"c", b"d"])
    settings = {"temperature": 3.0, "stops": stops, "cache": cache, "block_size": 3}
    lengths = [24, 1, 0, *[20] * 8]
    batch = run(tiny(kind), spec, new=lengths, **settings)
    assert len({len(text) for text in texts(batch)}) > 3 and batch.stopped.sum() > 3
    for row, (prompt, new) in enumerate(zip(PROMPTS, lengths, strict=True)):
        alone = run(tiny(kind), spec, [prompt], new, **settings)
        jax.tree.map(
            lambda a, b, row=row: np.testing.assert_array_equal(a[0], b[row]), alone, batch
        )
        text = "".join("abcd$"[token] for token in texts(alone)[0])
        assert alone.stopped[0] == text.endswith(("$", "bab", "cc"))
        assert not any(stop in text[:-1] for stop in ("$", "bab", "cc"))
        assert alone.passes[0] <= 1.25 * len(text) + 5  # No later block ran.


def test_blocks_share_the_steps():
    for steps, denoising in [(7, 7), (100, 13), (1, 4)]:
        decoded = run(tiny("block"), "confidence", steps=steps)
        assert (decoded.passes[0], decoded.capped[0]) == (denoising + 3, False)
        assert (decoded.tokens[:, :13] < MASK).all()


def test_the_cache_does_not_grow_past_the_window():
    def floats(new):
        model, sampler, _, keys, *rest = arguments(tiny("block"), "confidence", [[0]])
        tokens = jnp.full((1, new), MASK)
        canvas = Canvas(tokens, tokens > 0, tokens > 0)
        program = str(jax.make_jaxpr(decode)(model, sampler, canvas, keys, *rest))
        return set(re.findall(r"f32\[[\d,]*\]", program)) - {f"f32[1,{new}]"}  # The log_probs.

    assert floats(40) == floats(400)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dual", "prefix"])
def test_approximate_caches_are_exact_on_one_layer_only(cache):
    def both(layers):
        model = tiny("full", model__layers=layers)
        return (run(model, "confidence", block_size=5, cache=c) for c in (cache, "auto"))

    cached, plain = both(1)
    assert texts(cached) == texts(plain)
    assert cached.passes.tolist() == plain.passes.tolist() == [13] * 11
    later = [4 * 5, 4 * 5, 2 * 3] if cache == "dual" else [4 * 13, 4 * 8, 2 * 3]
    assert cached.positions.tolist() == [3 * (len(p) + 13) + sum(later) for p in PROMPTS]
    assert not np.array_equal(*(decoded.tokens for decoded in both(2)))


@slow
def test_an_approximate_cache_takes_scattered_gaps_and_shadows():
    model, _, canvas, *rest = arguments(tiny("full", model__layers=1), "wino", new=16)
    given = jnp.arange(24)[None] % 3 == 1
    tokens = canvas.tokens.at[:, 20:].min(jnp.where(given, 2, MASK))
    canvas = Canvas(tokens, canvas.present, canvas.editable & ~given)
    cached, plain = (
        decode(model, resolve_sampler("wino", {}, {"block_size": 4, "cache": c}), canvas, *rest)
        for c in ("prefix", "off")
    )
    np.testing.assert_array_equal(cached.tokens, plain.tokens)
    np.testing.assert_array_equal(cached.passes, plain.passes + 3)


def next_tokens(model, prompt, new):
    row = list(prompt)
    for _ in range(new):
        logits = dense_logits(model, row, row)[1][-1] if row else model.first_logits
        row.append(int(logits[:MASK].argmax()))
    return row[len(prompt) :]


@pytest.mark.slow
def test_ar_equals_numpy_for_any_prompt_and_past_the_window():
    decoded = run(tiny("ar"), "ar", new=20)
    assert texts(decoded) == [next_tokens(tiny("ar"), prompt, 20) for prompt in PROMPTS]
    assert decoded.passes.tolist() == [19] + [20] * 10  # A row's first token needs no pass.
    assert decoded.positions.tolist() == [len(prompt) + 19 for prompt in PROMPTS]


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.0, 2.0])
def test_speculative_writes_the_tokens_of_ar_for_any_weights(temperature):
    rates = []
    for seed in range(12):
        stops = Stops.build(6, [EOS] * (seed % 2))
        options = {"new": [24, 1, 2, *[23] * 8], "stops": stops, "temperature": temperature}
        ar, drafted = (run(tiny("hybrid", seed), s, **options) for s in ("ar", "speculative"))
        assert texts(drafted) == texts(ar) and (drafted.stopped == ar.stopped).all()
        rates.append(drafted.kept.sum() / drafted.passes.sum())
    assert 0.5 < min(rates) < max(rates) < 2  # Drafts were turned down, and taken.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "spec", "settings", "sizes"),
    [
        ("block", "confidence", {}, [3, 4, 4]),
        ("full", "confidence", {"block_size": 6}, [6, 6]),
        ("full", "revise", {"block_size": 6}, []),
        ("full", "less", {"block_size": 6, "cache": "dual"}, [6, 6]),
        ("ar", "ar", {}, [1] * 11),
    ],
)
def test_streams_and_frames_end_as_decode_does(kind, spec, settings, sizes):
    given = arguments(tiny(kind), spec, PROMPTS[5:6], temperature=1.0, **settings)
    whole = jax.device_get(decode(*given))
    *update, result = map(jax.device_get, stream(Job(*given)))
    pieces = [part.tokens[part.fresh].tolist() for part in update if part.fresh.any()]
    if kind == "full" and "cache" not in settings:  # A token may be final before its block is.
        assert {*itertools.accumulate(sizes)} <= {*itertools.accumulate(map(len, pieces))}
        assert sum(map(len, pieces)) == sum(sizes)
    else:
        assert list(map(len, pieces)) == sizes
    assert list(itertools.chain(*pieces)) == texts(whole)[0][: sum(sizes)]
    jax.tree.map(np.testing.assert_array_equal, result.decoded, whole)
    *_, last = frames(Job(*given))
    jax.tree.map(np.testing.assert_array_equal, last.decoded, whole)
