import dataclasses
import json
import math

import jax.numpy as jnp
import numpy as np
import pytest
from commands import TEXT
from scipy import stats
from toys import Fixed

import mdlm
from mdlm.data.tokenizers import CharTokenizer
from mdlm.eval.cli import main
from mdlm.eval.likelihood import measure_likelihood, per_token


@pytest.mark.parametrize("repeats", [1, 50])
def test_a_uniform_model_costs_log_v_even_on_less_than_a_row(text_run, tmp_path, repeats):
    (tmp_path / "text").write_text("aé日" * repeats, encoding="utf-8")  # 3 tokens in 6 bytes.
    uniform = {"denoiser": Fixed(jnp.zeros((48, 5))), "tokenizer": CharTokenizer("aé日")}
    model = dataclasses.replace(mdlm.load(text_run), **uniform)
    report = measure_likelihood(model, str(tmp_path / "text"), batch_size=3)
    assert report["tokens"] == 3 * repeats
    assert (report["bits_per_token"], report["bits_per_byte"]) == pytest.approx((2, 1), rel=1e-5)
    assert report["bits_per_token_standard_error"] == pytest.approx(0, abs=1e-5)
    assert "bound" in report["kind"]


def test_the_standard_error_is_over_rows():
    nats = np.random.default_rng(0).random((4, 9))
    expected = nats.mean() / 5, stats.sem(nats.mean(axis=0) / 5)
    assert per_token(nats, np.full(9, 5)) == pytest.approx(expected)


def test_the_command_scores_what_was_held_out_unless_given_a_file(text_run, tmp_path, capsys):
    def bits(*flags):
        main(["likelihood", f"--checkpoint={text_run}", f"--output={tmp_path}/r.json", *flags])
        return json.loads((tmp_path / "r.json").read_text())["bits_per_byte"]

    (tmp_path / "end").write_text(TEXT[-270:])
    (tmp_path / "backwards").write_text(TEXT[::-1])
    held_out = bits()
    assert f"bound: {held_out:.3f} bits per byte" in capsys.readouterr().out
    assert held_out == pytest.approx(bits(f"--data={tmp_path}/end", "--batch_size=4"), rel=1e-4)
    assert held_out < 1 < bits(f"--data={tmp_path}/backwards")


def test_a_sudoku_model_is_scored_on_test_grids(sudoku_run):
    bits = measure_likelihood(mdlm.load(sudoku_run), None)["bits_per_token"]
    assert math.log2(288) / 16 - 0.02 < bits < 1  # No model beats the entropy of the 288 grids.
