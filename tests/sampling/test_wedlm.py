"""WeDLM's attention, noise and streaming sampler, against passes over physically reordered rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from drafters import norm
from models import EOS, MASK, run_of, tiny
from scipy import stats
from scipy.special import softmax

from mdlm.data.rows import Batch
from mdlm.inference.language_model import LanguageModel
from mdlm.model.params import params_of
from mdlm.objectives.block import clean_pass
from mdlm.objectives.wedlm import Wedlm
from mdlm.sampling import Canvas, Query, Sampler, Stops, rules
from mdlm.sampling.program import Program
from mdlm.sampling.requests import Requests

FIELDS = {"model__reordering": True, "objective__name": "wedlm", "data__length": 24}


@pytest.fixture(scope="module")
def model():
    run = run_of("hybrid", **FIELDS)
    return LanguageModel(tiny("hybrid", **FIELDS), run.tokenizer, run.config)


def reordered_logits(denoiser, tokens, start):
    """A causal pass with the masks from `start` on moved to the end, their positions kept."""
    order = np.argsort([i >= start and x == MASK for i, x in enumerate(tokens)], kind="stable")
    w = {name: np.asarray(x, np.float64) for name, x in params_of(denoiser).items()}
    x, turns = w["embedding"][np.array(tokens)[order]], np.exp(1j * np.outer(order, [1, 0.01]))

    def heads(y):
        y = y.reshape(len(y), -1, 4)
        return y.repeat(4 // y.shape[1], axis=1)

    for index in range(2):
        p = {name.split(".")[1]: y[index] for name, y in w.items() if name.startswith("layers.")}
        q, k, v = (heads(norm(x, p["attention_norm"]) @ p[n]) for n in ("query", "key", "value"))
        q, k = ((y[..., :2] + 1j * y[..., 2:]) * turns[:, None] for y in (q, k))
        scores = np.einsum("ihk,jhk->hij", q, k.conj()).real / 2
        weights = softmax(np.where(np.tri(len(x)), scores, -np.inf), -1)
        x = x + np.einsum("hij,jhk->ihk", weights, v).reshape(x.shape) @ p["output"]
        h = norm(x, p["mlp_norm"])
        x = x + ((h @ p["gate"]) / (1 + np.exp(-h @ p["gate"])) * (h @ p["up"])) @ p["down"]
    return (norm(x, w["norm.scale"]) @ w["head"])[np.argsort(order)]


@pytest.mark.parametrize("attention", ["dense", "chunked"])
def test_training_sees_each_block_reordered_after_the_clean_ones(model, attention, monkeypatch):
    monkeypatch.setenv("MDLM_ATTENTION", attention)
    rng = np.random.default_rng(0)
    batch = Batch.of(clean := rng.integers(0, 4, (1, 12)))
    noisy = np.where(rng.random(clean.shape) < 0.5, MASK, clean)
    logits = jax.jit(lambda m: clean_pass(m, batch).denoiser(batch.query(noisy), 12))(
        model.denoiser
    )
    for start in (0, 4, 8):
        row = [*clean[0, :start], *noisy[0, start : start + 4]]
        expected = reordered_logits(model.denoiser, row, start)[start:]
        np.testing.assert_allclose(logits[0, start : start + 4], expected, atol=1e-4)


def test_each_block_masks_its_share_and_the_weights_make_a_mean():
    batch = Batch.of(np.ones((64, 16), int), 3)
    _, masked, weight, _ = Wedlm(block_size=8).corrupt(jax.random.key(0), batch)
    assert not (masked & ~batch.targets).any()
    np.testing.assert_allclose((masked * weight).sum(), batch.targets.sum(), rtol=1e-5)
    inverse = 1 / np.asarray(weight[:, ::8])
    t, counts = inverse / inverse.max(), np.asarray(masked).reshape(64, 2, 8).sum(axis=2)
    assert (np.abs(counts - t * np.array([[5, 8]])) < 0.5 + 8 / 64).all()
    assert stats.kstest(t[:, 1], "uniform").statistic < 2 / 64


def decoded(denoiser, prompt, count, window, limit):
    """Returns the answer by the formula, and the passes after the prompt's."""
    tokens, start, passes = [*prompt, *[MASK] * count], len(prompt), 0
    while MASK in tokens:
        seen = tokens[: start + window]
        masks, logits = (
            np.flatnonzero(np.equal(seen, MASK)),
            reordered_logits(denoiser, seen, start),
        )
        start, passes = min(masks, default=len(seen)), passes + 1
        probs = softmax(logits[masks, :EOS], -1)
        cost = stats.entropy(probs, axis=-1) + 0.02 * (masks - start)
        for i in np.flatnonzero((cost < limit) | (cost == cost.min(initial=9))):
            tokens[masks[i]] = probs[i].argmax()
    return tuple(tokens[len(prompt) :]), passes


def test_the_sampler_follows_the_formula(model):
    prompts, options = ["abcab", "d", "ccdcb", "ba", "dad"], {"window": 5, "max_tokens": 14}
    totals = []
    for limit in (0.0, 0.9, 9.0):
        results = model.generate(
            prompts, "wedlm", max_entropy=limit, ban=[EOS], batch_size=2, **options
        )
        for prompt, result in zip(prompts, results, strict=True):
            expected = decoded(model.denoiser, model.tokenizer.encode(prompt), 14, 5, limit)
            assert (result.token_ids, result.passes - 1) == expected
        totals.append(sum(x.passes for x in results))
    assert totals[0] > totals[1] > totals[2]


def test_streaming_stops_where_generating_does(model):
    options = {"window": 5, "max_tokens": 20, "temperature": 1.0, "ban": [EOS], "stop": "ab"}
    (whole,) = model.generate("dad", "wedlm", **options)
    assert whole.finish == "stop"
    assert "".join(model.stream("dad", "wedlm", **options)) == whole.text


def test_the_cache_equals_a_causal_pass_over_the_output(model):
    sampler = Sampler.of(rules.named("wedlm")(window=6, max_entropy=0.9), temperature=1.0)
    program = Program.of(model.denoiser, sampler, Stops.build(6, []), jnp.zeros(6, bool))
    tokens = jnp.array([[0, 1, 2, *[MASK] * 37]])  # It outgrows the window of 24.
    canvas = Canvas(tokens, jnp.ones((1, 40), bool), jnp.ones((1, 37), bool))
    rows = jax.jit(Program.begin)(program, canvas, Requests.of(jax.random.key(0)[None]))
    while not rows.counters.done.all():
        rows = jax.jit(Program.advance)(program, rows)
    _, causal = jax.jit(lambda m, q: m.encode(q, None))(
        model.denoiser, Query.of(rows.tokens, canvas.present)
    )
    held = np.asarray(rows.cache.positions[0])
    assert held.min() >= 0 and held.max() >= 33 and rows.counters.passes[0] == rows.step[0] + 1
    for ours, theirs in zip(*map(jax.tree.leaves, (rows.cache[:2], causal[:2])), strict=True):
        np.testing.assert_allclose(ours, theirs[:, :, :, held], atol=1e-4)
