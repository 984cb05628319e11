import json
import shutil

import pytest

import mdlm
from mdlm.eval import calibrate as calibration
from mdlm.eval.cli import main
from mdlm.tasks import sudoku


@pytest.fixture
def calibrate(tmp_path):
    def run(checkpoint, *flags):
        copy = shutil.copytree(checkpoint, tmp_path / "run", dirs_exist_ok=True)
        main(["calibrate", f"--checkpoint={copy}", f"--output={tmp_path}/report.json", *flags])
        return json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.mark.slow
def test_the_cheapest_good_setting_is_confirmed_and_stored(
    sudoku_run, calibrate, tmp_path, compiles
):
    sweeps = "--samplers=confidence@steps=1/2/4/6,threshold@threshold=0/0.5/0.9/0.99"
    report = calibrate(
        sudoku_run, "--task=sudoku", "--limit=400", "--tolerance=0.03", sweeps, "--batch_size=50"
    )
    assert compiles.count("jit(exchange)") == 2
    reference, *tried = report["search"]
    good = [r for r in tried if r["score"] >= reference["score"] - 0.03]
    assert (reference["passes"], report["task"]["split"]) == (8, "validation")
    assert 0 < len(good) < len(tried)
    assert report["confirmation"][1]["name"] == min(good, key=lambda r: r["positions"])["name"]
    confirmed = report["confirmation"][-1]
    assert confirmed["name"] == report["chosen"]["name"] and confirmed["difference"] >= -0.03

    puzzles = sudoku.random_puzzles(50, 16, 8, "test", 0)
    model, chosen = mdlm.load(tmp_path / "run"), report["chosen"]
    auto = model.generate(puzzles, "auto", batch_size=50)
    assert auto == model.generate(puzzles, chosen["sampler"], batch_size=50, **chosen["settings"])
    assert sum(result.passes for result in auto) < 50 * 5
    with pytest.raises(mdlm.InputError, match="eval calibrate"):
        mdlm.load(tmp_path / "run", weights="raw").generate(puzzles, "auto")


def test_a_setting_that_fails_on_unseen_examples_is_not_chosen(sudoku_run, calibrate, tmp_path):
    easy, hard = (sudoku.random_puzzles(50, 16, blanks, "validation", 0) for blanks in (2, 14))
    (tmp_path / "task.txt").write_text("\n".join(map("\n".join, zip(easy, hard, strict=True))))
    flags = f"--task={tmp_path}/task.txt", "--samplers=confidence@steps=1", "--tolerance=0.1"
    report = calibrate(sudoku_run, *flags, "--batch_size=50")
    assert report["search"][1]["difference"] >= -0.1 > report["confirmation"][1]["difference"]
    assert (report["chosen"]["name"], report["chosen"]["settings"]["steps"]) == ("confidence", 0)


def test_without_a_scorer_quality_is_agreement_and_the_report_says_so(text_run, calibrate, capsys):
    report = calibrate(text_run, "--task=text", "--max_tokens=8", "--samplers=confidence@steps=4")
    assert report["quality"] == "agreement with the reference"
    assert report["search"][0]["score"] == 1 and report["chosen"]["settings"]["temperature"] == 0
    assert "agreement with the reference" in capsys.readouterr().out


def test_every_default_sweep_builds(reflect_run):
    entries = calibration.parse_entries(",".join(calibration._SWEEPS), mdlm.load(reflect_run), {})
    assert len({entry.name for entry in entries}) == len(entries) > 50
