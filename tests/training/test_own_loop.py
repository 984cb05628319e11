"""Training a loaded model's Flax module in a loop of one's own."""

import re
import runpy
import sys

import jax
import numpy as np
import optax
import pytest
from commands import ROOT
from flax import nnx
from models import run_of, tiny

import mdlm
from mdlm.data.tokenizers import CharTokenizer
from mdlm.model.params import params_of

KEY = jax.random.key(0)


def model_of(kind, **fields):
    module = nnx.clone(tiny(kind, **fields))
    return mdlm.LanguageModel(module, CharTokenizer("abcd"), run_of(kind, **fields).config)


def test_the_example_lowers_its_loss_and_saves_the_trained_model(
    pretrained, book, tmp_path, monkeypatch, capsys
):
    folder, script = pretrained("llama"), ROOT / "examples/own_loop.py"
    # Loading unstacks the layers of any wide model.
    monkeypatch.setattr("mdlm.model.storage.NARROW", 0)
    monkeypatch.setattr(sys, "argv", ["", str(folder), str(book), str(tmp_path / "new")])
    model = runpy.run_path(str(script))["model"]
    losses = [float(x) for x in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(script.read_text().splitlines()) <= 30 and losses[-1] < 0.9 * losses[0]
    line = book.read_text().splitlines()[0]
    models = mdlm.load(folder), model, mdlm.load(tmp_path / "new")
    before, trained, saved = (x.log_likelihood(line)[0].log_prob for x in models)
    assert before < trained == pytest.approx(saved, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "objective", "settings"),
    [
        ("block", "masked", {}),
        ("uniform", None, {}),
        ("edit", None, {}),
        ("full", "reflective", {}),
        ("full", "progressive", {"rounds": (2,)}),
        ("full", "trajectory", {"span": 4}),
        ("full", "grpo", {"group": 8, "reward": lambda text, example: text.count("a")}),
        ("full", f"{ROOT}/examples/cloze.py:Cloze", {"rate": 0.9}),
    ],
)
def test_every_objective_has_a_gradient(kind, objective, settings):
    model = model_of(kind)
    loss, module = mdlm.make_loss(model, objective, **settings), model.module
    batch = model.batch(["abcd", "cc"], ["a", "bd"])
    value, grads = nnx.jit(nnx.value_and_grad(loss))(module, batch, KEY, tiny("full", seed=1))
    assert np.isfinite(value) and 0 < optax.tree.norm(grads) < np.inf


def test_a_batch_scores_only_the_responses():
    batch = model_of("block").batch(["cd", "abcd"], ["a", "bb"])
    assert batch.tokens[:, :8].tolist() == [[0, 2, 3, 4, 0, 0, 0, 0], [1, 1, 0, 1, 2, 3, 4, 4]]
    assert batch.targets.sum(axis=1).tolist() == [3, 6]


def test_a_loss_says_what_it_lacks():
    model = model_of("full")
    with pytest.raises(mdlm.InputError, match="another kind of model"):
        mdlm.make_loss(model, "uniform")
    with pytest.raises(mdlm.InputError, match="reward"):
        mdlm.make_loss(model, "grpo")
    with pytest.raises(mdlm.InputError, match="needs a teacher"):
        mdlm.make_loss(model, "trajectory")(model.module, model.batch("ab"), KEY)


def test_a_loss_refuses_the_layout_for_sampling():
    model = mdlm.load("tiny-sudoku")
    with pytest.raises(mdlm.InputError, match="give a model's `module`"):
        mdlm.make_loss(model)(model.denoiser, model.batch("12"), KEY)


def test_dropout_acts_only_with_a_key_and_keeps_the_mean():
    config = {"model__layers": 1, "model__dropout": 0.25}
    model, plain = model_of("full", **config), model_of("full", model__layers=1)
    for each in (model, plain):  # The layer's output is then linear in the only dropped branch.
        each.module.layers.mlp.down.kernel[...] *= 0
    query = model.batch("abcd").query(np.zeros((1, 12), int))
    expected = jax.jit(lambda m: m.hidden_states(query))(plain.module)
    np.testing.assert_array_equal(jax.jit(lambda m: m.hidden_states(query))(model.module), expected)
    draw = jax.vmap(lambda m, key: m.with_dropout(key).hidden_states(query), (None, 0))
    draws = jax.jit(draw)(model.module, jax.random.split(KEY, 2000))
    assert np.mean(draws == model.module.embed(query)[None]) == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(draws.mean(axis=0), expected, rtol=0.06, atol=0.2)
    assert params_of(model.module).keys() == params_of(plain.module).keys()
