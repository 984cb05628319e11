"""The Python interface of a loaded model."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest
from commands import ROOT
from models import MASK, around, dense_logits, run_of, tiny
from scipy.special import log_softmax
from toys import Fixed

import mdlm
from mdlm.data.tokenizers import CharTokenizer

SLOW = pytest.mark.slow


def model_of(kind):
    return mdlm.LanguageModel(tiny(kind), CharTokenizer("abcd"), run_of(kind).config)


def log_probs(logits):
    return log_softmax(logits[..., :MASK], axis=-1)


@pytest.mark.parametrize("kind", ["full", "tied", "ar"])
def test_forward_follows_the_models_own_attention(kind):
    model, rows = model_of(kind), [[0, 1, 2, 3, 1, MASK, 2, 0], [3, 3, MASK, 1]]
    out = model.forward(rows)
    assert out.present.sum(axis=1).tolist() == [8, 4] and out.hidden.shape == (2, 8, 16)
    for row, logits in zip(rows, out.logits, strict=True):
        noisy, clean = dense_logits(model.denoiser, row, row)
        expected = clean[:, :MASK] if kind == "ar" else noisy
        np.testing.assert_allclose(logits[: len(row)], expected, atol=1e-4)
    unembedded = out.hidden @ np.asarray(model.denoiser.head[...])
    np.testing.assert_allclose(out.logits, unembedded[..., : out.logits.shape[2]], atol=1e-4)


def test_an_autoregressive_likelihood_is_exact():
    model, ids = model_of("ar"), [0, 1, 2, 3, 1]
    each = log_probs(dense_logits(model.denoiser, ids, ids)[1])[range(4), ids[1:]]
    (result,) = model.log_likelihood(["cdb"], ["ab"])
    assert result == (pytest.approx(each[1:].sum(), abs=1e-4), True, 3)
    assert model.log_likelihood([ids[2:]], [ids[:2]]) == [result]


def test_a_masked_models_likelihood_is_the_mean_over_all_orders():
    model, ids, totals = model_of("full"), np.array([0, 1, 2]), []
    for order in map(list, itertools.permutations(range(3))):
        shown = (np.where(np.isin(range(3), order[:n]), ids, MASK) for n in range(3))
        steps = (log_probs(dense_logits(model.denoiser, x, x)[0]) for x in shown)
        totals.append(sum(p[i, ids[i]] for p, i in zip(steps, order, strict=True)))
    (result,) = model.log_likelihood("abc", draws=600)
    assert result == (pytest.approx(np.mean(totals), rel=0.05), False, 3)


def test_a_result_has_each_tokens_probability_and_step():
    probs = np.full((32, 6), 0.01)
    probs[range(1, 4), [2, 0, 3]] = 0.6, 0.9, 0.8
    model = around(Fixed(jnp.log(probs)))
    (result,) = model.generate([[1]], "confidence", max_tokens=3)
    assert (result.prompt, result.text, result.token_ids) == ("b", "cad", (2, 0, 3))
    assert result.steps == (2, 0, 1)
    expected = [math.log(p / (p + 0.04)) for p in (0.6, 0.9, 0.8)]
    assert result.log_probs == pytest.approx(expected, abs=1e-5)
    assert "log_probs" not in result.to_json({})


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [
        ("ar", "ar"),
        pytest.param("hybrid", "speculative", marks=SLOW),
        pytest.param("block", "confidence", marks=SLOW),
        pytest.param("edit", "edit", marks=SLOW),
    ],
)
def test_every_loop_records_what_the_model_predicted_on_that_step(kind, sampler):
    model, prompts = model_of(kind), [[0, 1], [2], [3, 3, 1]]
    options = {"max_tokens": 5, "temperature": 1.0, "batch_size": 2, "logit_bias": {4: -30}}
    for prompt, result in zip(prompts, model.generate(prompts, sampler, **options), strict=True):
        ids, steps = (
            np.array([*prompt, *result.token_ids]),
            np.array([-1] * len(prompt) + [*result.steps]),
        )
        assert sampler == "speculative" or sorted(result.steps) == [0, 1, 2, 3, 4]
        for at, found in enumerate(result.log_probs, len(prompt)):
            noisy, clean = dense_logits(model.denoiser, np.where(steps < steps[at], ids, MASK), ids)
            logits = clean[at - 1] if model.denoiser.config.causal else noisy[at]
            assert found == pytest.approx(log_softmax(logits[:4])[ids[at]], abs=1e-3)


def test_token_ids_may_have_gaps():
    model = around(Fixed(jnp.zeros((32, 6))))
    (result,) = model.generate(np.array([3, MASK, MASK, 1, MASK]), "confidence", infill=True)
    assert (result.text, result.token_ids) == ("daaba", (0, 0, 0))


def test_a_full_sequence_model_streams_the_text_that_no_mask_precedes():
    probs = np.full((32, 6), 0.01)
    probs[range(1, 6), [0, 1, 2, 3, 0]] = 0.8, 0.9, 0.7, 0.5, 0.6
    model = around(Fixed(jnp.log(probs)))
    assert [*model.stream("a", "confidence", max_tokens=5)] == ["ab", "c", "da"]


def test_a_saved_model_loads_and_says_who_can_read_it(tmp_path, capsys):
    model = mdlm.load("tiny-sudoku")
    model.save(str(tmp_path / "copy"))
    assert "Only mdlm can read it" in capsys.readouterr().err
    copy = mdlm.load(str(tmp_path / "copy"))
    np.testing.assert_array_equal(copy.module.head[...], model.module.head[...])
    with pytest.raises(mdlm.InputError, match="not an empty folder"):
        model.save(tmp_path / "copy")


WRONG = {
    "load": {"path": 5, "step": "last", "weights": 1, "mesh": "fsdp", "dtype": float},
    "train": {"config": 5, "workdir": None, "overrides": ["a=1"], "callbacks": [print]},
    "make_loss": {"model": "tiny-sudoku", "objective": 5, "reward": "exact", "max_t": "high"},
    "generate": {
        **{"prompts": 5, "sampler": 5, "infill": "yes", "revise": "no", "chat": "yes"},
        **{"chat_template_kwargs": 5, "max_tokens": "9", "max_gap": 2.5, "stop": 5, "seed": "1"},
        **{"batch_size": "8", "temperature": "hot", "steps": 1.5, "regex": 5, "json_schema": 5},
        **{"guidance_scale": "2", "negative_prompt": 5, "classifier": 5, "classifier_scale": "1"},
        **{"ban": 5, "logit_bias": {"a": "up"}},
    },
    "stream": {"prompt": 5, "sampler": [5], "max_tokens": [3], "stop": [None], "seed": 0.5},
    "forward": {"ids": [1, 2]},
    "log_likelihood": {"texts": [None], "prompts": 5, "draws": 0, "seed": "1", "batch_size": None},
    "batch": {"texts": b"ab", "prompts": [5.0]},
    "save": {"path": 5, "dtype": "int8"},
    "encode": {"text": b"ab"},
    "decode": {"ids": "ab"},
}


@pytest.mark.parametrize(("function", "name"), [(f, name) for f in WRONG for name in WRONG[f]])
def test_an_argument_of_the_wrong_type_is_named(function, name, tmp_path):
    model = model_of("full")
    right = {
        "load": {"path": ROOT / "tests/frozen/run"},
        "train": {"config": "text", "workdir": tmp_path},
        "make_loss": {"model": model},
        "generate": {"prompts": "a"},
        "stream": {"prompt": "a"},
        "log_likelihood": {"texts": "a"},
        "batch": {"texts": "a"},
        "save": {"path": tmp_path},
    }
    owner = next(x for x in (model, model.tokenizer, mdlm) if hasattr(x, function))
    with pytest.raises(mdlm.InputError, match=rf"\b{name} is "):
        getattr(owner, function)(**right.get(function, {}) | {name: WRONG[function][name]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.forward([[6]]), "ids has the id 6; use ids from 0 to 5"),
        (lambda model: model.forward([[]]), "empty row"),
        (lambda model: model.forward([[0] * 13]), "shorten it to the model's 12"),
        (lambda model: model.generate([[0, MASK]]), "pass infill=True"),
        (lambda model: model.generate([[0]], infill=True), "has no gap"),
        (lambda model: model.log_likelihood(["a", ""]), "text 2 is empty"),
        (lambda model: model.batch([[0, MASK]]), "text 1 has the mask id"),
        (lambda model: model.stream("a", batch_size=2), "stream takes no batch_size"),
        (lambda model: model.log_likelihood(["a"], ["a", "b"]), "one for each of the texts"),
    ],
)
def test_a_value_that_the_model_cannot_take_is_refused(call, message):
    with pytest.raises(mdlm.InputError, match=message):
        call(model_of("full"))
