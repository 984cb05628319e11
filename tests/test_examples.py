"""The examples use the public names alone, and do what the guide says."""

import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import own_model
import pytest
import settling
from commands import ROOT
from prophet import Prophet
from toys import M, Mixture, run

import mdlm
from mdlm.sampling import Query, rules
from mdlm.tasks import sudoku


@pytest.mark.parametrize(("name", "most"), [("prophet", 40), ("adapter", 20), ("cloze", 25)])
def test_they_are_short(name, most):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) <= most


def test_they_import_only_public_names():
    text = "".join(path.read_text() for path in ROOT.glob("examples/*.py"))
    imports = re.findall(r"from (mdlm\S*) import (.*)", text)
    assert {module for module, _ in imports} == {"mdlm.objectives", "mdlm.sampling", "mdlm.tasks"}
    for module, names in imports:
        assert {*names.split(", ")} <= {*importlib.import_module(module).__all__}


def prophet_in_numpy(toy, row, bars):
    row, steps = list(row), row.count(M)
    for step in range(1, steps + 1):
        masks, p = [i for i, token in enumerate(row) if token == M], toy.posterior(row)
        second, first = np.log(np.sort(p[masks])[:, -2:]).T
        exits = np.mean(first - second) >= bars[(step / steps >= 0.33) + (step / steps >= 0.67)]
        for i in masks if exits else [masks[first.argmax()]]:
            row[i] = p[i].argmax()
        if M not in row:
            break
    return row, step


def test_prophet_follows_its_formula():
    row, bars, passes = [1, *[M] * 11], (2.0, 1.4, 0.9), set()
    for seed in range(8):
        toy = Mixture.random(seed, spread=0.3)
        ours = run(toy, [row], Prophet(early=bars[0], middle=bars[1], late=bars[2]))
        assert (ours.tokens[0].tolist(), ours.passes[0]) == prophet_in_numpy(toy, row, bars)
        passes.add(int(ours.passes[0]))
    assert len(passes) > 1


@pytest.mark.slow
def test_prophet_stacks_from_outside_the_package(reflect_run):
    puzzles = sudoku.random_puzzles(8, 16, 6, "test", 0)
    spec = f"{ROOT}/examples/prophet.py:Prophet+asrd+reflect"
    results = mdlm.load(reflect_run).generate(puzzles, spec, early=4.0, anchor_after=2)
    assert sum(sudoku.solves(x.text, x.prompt) for x in results) >= 7


def test_settling_counts_the_pass_from_which_a_guess_holds():
    toy, row = Mixture.random(3), [M] * 10
    run(toy, [row], settling.Settling())
    jax.effects_barrier()
    guesses, expected = [], []
    while M in row:
        guesses.append((p := toy.posterior(row)).argmax(axis=1))
        i = np.where(np.equal(row, M), p.max(axis=1), -1).argmax()
        row[i] = guesses[-1][i]
        expected.append(max((n + 2 for n, g in enumerate(guesses) if g[i] != row[i]), default=1))
    assert sorted(settling.passes) == sorted(expected) and max(expected) > 1


def test_the_adapter_is_shown_every_training_free_sampler():
    trained = {"reflect", "edit", "uniform", "gemma", "ar", "speculative", "lookup", "wedlm"}
    assert {*rules.names()} - trained <= {*own_model.SAMPLERS}


@pytest.mark.parametrize(
    "name",
    [x if "+" in x else pytest.param(x, marks=pytest.mark.slow) for x in own_model.SAMPLERS],
)
def test_a_foreign_model_fills_every_mask(name):
    tokens = jnp.array([[3, 1, own_model.MASK, own_model.MASK, own_model.MASK, 9]])
    with jax.numpy_rank_promotion("allow"):
        result = own_model.fill(own_model.random_model(), tokens, name)
    assert own_model.MASK not in result.tokens[0] and not result.capped.any()
    assert result.tokens[0].tolist()[:2] == [3, 1] and result.tokens[0, -1] == 9


def test_the_adapter_hides_padding():
    tokens, present = jnp.array([[5, 5, 3, 1, own_model.MASK]]), jnp.arange(5)[None] > 1
    with jax.numpy_rank_promotion("allow"):
        model = own_model.random_model()
        padded, bare = (model(Query.of(tokens[:, n:], present[:, n:]), 2) for n in (0, 2))
    np.testing.assert_allclose(padded, bare, atol=1e-6)
