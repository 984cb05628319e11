"""`--dtype` and `--quantize`, as users meet them."""

import json
import shutil

import jax
import numpy as np
import pytest
from commands import TINY

import mdlm
from mdlm.cli import export, sample, train
from mdlm.eval import cli as evaluate
from mdlm.model.params import params_of

PUZZLE = "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"


@pytest.mark.parametrize("flag", ["--dtype=bfloat16", "--quantize=int8"])
def test_a_narrow_model_solves_the_puzzle_and_says_its_precision(flag, capsys):
    sample.main(["--checkpoint=tiny-sudoku", f"--prompt={PUZZLE}", flag])
    out, err = capsys.readouterr()
    assert out.startswith("534678912672195348") and f"in {flag.partition('=')[2]}" in err


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["less", "asrd", "klass", "wino", "less+asrd", "remdm"])
def test_samplers_run_in_int8(sampler, sudoku_run):
    (result,) = mdlm.load(sudoku_run, quantize="int8").generate("1234341221434...", sampler)
    assert result.text == "1234341221434321"


def test_a_report_records_the_precision(sudoku_run, tmp_path):
    flags = [f"--checkpoint={sudoku_run}", "--task=sudoku", "--limit=8", "--quantize=int8"]
    evaluate.main(["score", *flags, f"--output={tmp_path}/r.json"])
    assert json.loads((tmp_path / "r.json").read_text())["quantize"] == "int8"


def test_a_quantised_model_is_close_and_cannot_be_trained_or_saved(pretrained, tmp_path):
    exact, model = (mdlm.load(pretrained("llama"), quantize=x) for x in (None, "int8"))
    expected, found = (x.forward([[5, 9, 200, 31]]).logits for x in (exact, model))
    assert 0 < np.std(found - expected) < 0.05 * np.std(expected)
    for use in (lambda: model.module, lambda: model.save(tmp_path / "out")):
        with pytest.raises(mdlm.InputError, match="without quantize"):
            use()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator always rounds")
def test_weights_that_auto_rounds_are_saved_and_trained_exactly(pretrained, tmp_path, monkeypatch):
    exact = params_of(mdlm.load(pretrained("llama")).module)
    monkeypatch.setenv("MDLM_DTYPE", "bfloat16")
    model = mdlm.load(pretrained("llama"))
    assert model.denoiser.table.dtype == "bfloat16"
    model.save(tmp_path / "saved")
    export.main([f"--checkpoint={pretrained('llama')}", f"--output={tmp_path}/exported"])
    for each in (model, *(mdlm.load(tmp_path / x, dtype="float32") for x in ("saved", "exported"))):
        jax.tree.map(np.testing.assert_array_equal, params_of(each.module), exact)


@pytest.mark.parametrize("flag", ["--dtype=float16", "--quantize=int3"])
def test_another_precision_is_refused_with_the_choices(flag, refused):
    assert "choose from" in refused(sample.main, "--checkpoint=tiny-sudoku", flag)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU chooses")
def test_a_run_resumes_in_its_own_precision(book, tmp_path, monkeypatch, capsys, refused):
    def flags(name, steps):
        given = ["--config=text", f"--workdir={tmp_path / name}", f"--config.data.path={book}"]
        return [*given, *TINY, f"--config.train.steps={steps}", "--config.train.validate_every=0"]

    def trains_in(name, steps, auto, *more):
        monkeypatch.setenv("MDLM_DTYPE", auto)
        train.main([*flags(name, steps), *more])
        recorded = json.loads((tmp_path / name / "run.json").read_text())["precision"]
        assert f"device(s), in {recorded}" in capsys.readouterr().err
        return recorded

    assert trains_in("new", 1, "bfloat16") == "bfloat16"
    shutil.copytree(tmp_path / "new", tmp_path / "released")
    stored = json.loads((path := tmp_path / "released/run.json").read_text())
    path.write_text(json.dumps({k: v for k, v in stored.items() if k != "precision"}))
    assert trains_in("new", 2, "float32") == "bfloat16"
    assert trains_in("released", 2, "bfloat16") == "float32"
    assert trains_in("released", 3, "bfloat16", "--dtype=float32") == "float32"
    assert trains_in("released", 4, "bfloat16") == "float32"
    assert "model.dtype was" in refused(train.main, *flags("new", 3), "--dtype=float32")
