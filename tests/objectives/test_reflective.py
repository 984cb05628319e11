"""Post-training for reflective masking, and repair by the real commands."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import TINY, json_lines, overrides
from scipy.special import log_softmax
from toys import Attentive, Fixed, M

import mdlm
from mdlm.cli import sample, train
from mdlm.data.rows import Batch
from mdlm.model.params import params_of
from mdlm.objectives.base import Context
from mdlm.objectives.reflective import Reflective
from mdlm.tasks import sudoku

KEY = jax.random.key(0)
ZEROS = Batch.of(np.zeros((3000, 16), int), prompt_length=2)


def test_how_long_a_position_shows_each_state():
    noised = jax.jit(Reflective(mask_id=5, vocab_size=6, banned=(4,), generation=0.0).corrupt)(
        KEY, ZEROS
    )
    states = np.asarray(noised.states).swapaxes(1, 2)  # [rows, positions, time]
    wrong, masked = states[(states[..., 0] % 5) > 0], states[states[..., 0] == 5]
    shares = [
        (wrong % 5 > 0).mean(),
        (wrong == 5).mean(),
        (wrong == 0).mean(),
        (masked == 5).mean(),
    ]
    np.testing.assert_allclose(shares, [1 / 2, 1 / 3, 1 / 6, 7 / 12], atol=0.015)
    assert set(wrong[:, 0]) == {1, 2, 3} and (wrong[:, -1] % 5 == 0).all()
    assert not states[:, :2].any()
    np.testing.assert_allclose(np.bincount(noised.now) / 3000, [1 / 6] * 6, atol=0.03)
    shown = np.asarray(noised.states)[range(3000), noised.now]
    assert (noised.labels == np.where(shown % 5 > 0, 5, 0)).all()


def test_wrong_tokens_from_the_frozen_model_are_its_top_50_without_the_truth():
    weights = np.array([50.0, 30, 10, *np.linspace(0.11, 0.1, 57)])
    objective = Reflective(mask_id=60, vocab_size=61, banned=(), wrong_tokens="model")
    frozen = Fixed.of([weights / weights.sum()] * 16)
    drawn = objective.mistakes(KEY, ZEROS, jnp.array(ZEROS.targets), Context(frozen)).ravel()
    assert set(drawn.tolist()) == set(range(1, 51))
    assert float((drawn == 1).mean()) == pytest.approx(30 / weights[1:51].sum(), abs=0.01)


@pytest.mark.slow
def test_the_loss_gives_the_model_the_history_that_sampling_would():
    toy, rng = Attentive.random(0, length=8), np.random.default_rng(0)
    objective = Reflective(mask_id=5, vocab_size=6, banned=(), max_wrong=0.9)
    noised = objective.corrupt(KEY, Batch.of(rng.integers(0, 5, (12, 8)), prompt_length=1))
    expected = 0
    for states, now, labels in zip(*map(np.asarray, noised[1:]), strict=True):
        memory = sum(0.1 * 0.5 ** (now - t) * np.asarray(toy.table)[states[t]] for t in range(now))
        row = np.where(states[now] == 5, M, states[now]).tolist()
        for i in range(1, 8):
            p, wrong = toy.predict(row, i, memory[i] if now else 0)
            expected -= log_softmax(np.log([*p, wrong + 1e-300]))[labels[i]]
    total, count = objective.loss(toy, noised)
    assert (float(total), count) == (pytest.approx(expected, rel=1e-4), 84)


def test_the_post_trained_model_repairs_drafts_and_leaves_right_ones(reflect_run, tmp_path):
    drafts, truths = zip(*sudoku.random_drafts(40, 16, (1, 1), "test", 0), strict=True)
    (tmp_path / "in.txt").write_text("\n".join([*drafts, *truths]))
    files = [f"--input={tmp_path}/in.txt", f"--output={tmp_path}/out.jsonl"]
    sample.main([f"--checkpoint={reflect_run}", "--config=reflect", "--revise", *files])
    lines = json_lines(tmp_path / "out.jsonl")
    assert sum(x["text"] == truth for x, truth in zip(lines, truths, strict=False)) >= 32
    assert sum((x["text"], x["passes"]) == (x["prompt"], 1) for x in lines[40:]) >= 36


@pytest.mark.slow
def test_it_generates_too_under_its_own_sampler_and_under_others(reflect_run):
    model, puzzles = mdlm.load(reflect_run), sudoku.random_puzzles(32, 16, 8, "test", 0)
    for spec in (None, "less+asrd+reflect"):
        results = model.generate(puzzles, spec)
        assert sum(sudoku.solves(r.text, r.prompt) for r in results) >= 28


@pytest.mark.slow
def test_post_training_resumes_bit_for_bit_without_its_parent(text_run, tmp_path):
    parent = shutil.copytree(text_run, tmp_path / "parent")
    fields = {"init": parent, "train.steps": 4, "train.checkpoint_every": 2}
    flags = ["--config=text:reflect", *overrides(fields | {"train.validate_every": 0})]
    train.main([*flags, f"--workdir={tmp_path}/run"])
    whole, start = (params_of(mdlm.load(path).denoiser) for path in (tmp_path / "run", parent))
    assert 0 < np.abs(whole["head"] - start["head"]).max() < 0.01
    shutil.rmtree(tmp_path / "run/checkpoints/4")
    shutil.rmtree(parent)
    train.main([*flags, f"--workdir={tmp_path}/run"])
    resumed = params_of(mdlm.load(tmp_path / "run").denoiser)
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)


def test_a_parent_that_does_not_fit_is_refused(text_run, tmp_path, refused):
    flags = f"--config.init={text_run}", f"--workdir={tmp_path}/run"
    assert "was trained on text" in refused(train.main, "--config=sudoku:reflect", *flags)
    wider = "--config=text:reflect", *TINY, "--config.model.width=64"
    assert "model.width is 64, and 32 in" in refused(train.main, *wider, *flags)
    assert not (tmp_path / "run").exists()
