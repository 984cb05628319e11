"""`score --baseline`, the gate for a user's CI."""

import json

import numpy as np
import pytest

from mdlm.eval.cli import main
from mdlm.eval.intervals import is_a_drop


@pytest.mark.parametrize(
    ("worse", "better", "drops"),
    [(0, 0, False), (5, 0, False), (6, 0, True), (8, 1, True), (7, 1, False), (0, 30, False)],
)
def test_the_sign_test(worse, better, drops):
    """The chances are 1, 1/32, 1/64, 10/512, 9/256 and 1, against 1/40."""
    assert is_a_drop(np.array([-1.0] * worse + [1.0] * better + [0.0] * 100)) == drops


def test_noise_seldom_counts_as_a_drop_and_a_shift_does():
    noise = np.random.default_rng(0).normal(size=(200, 50))
    assert np.mean([*map(is_a_drop, noise)]) < 0.06
    assert np.mean([*map(is_a_drop, noise - 0.7)]) > 0.95


@pytest.fixture(scope="module")
def stored(sudoku_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "report"
    flags = ["score", f"--checkpoint={sudoku_run}", "--task=sudoku", "--limit=64"]
    main([*flags, "--samplers=confidence", f"--output={path}"])
    return [*flags, "--samplers=confidence"], path


def test_the_same_model_passes_and_a_worse_one_fails_with_its_report(stored, tmp_path, capsys):
    flags = [*stored[0], f"--baseline={stored[1]}", f"--output={tmp_path}/new"]
    main(flags)
    assert "against the baseline" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"confidence scores .* a drop beyond noise"):
        main([*flags, "--config.steps=1", "--config.temperature=2"])
    (then,), (now,) = (json.loads(x.read_text())["samplers"] for x in (stored[1], tmp_path / "new"))
    assert now["baseline"]["difference"] == pytest.approx(now["score"] - then["score"])


def test_what_cannot_be_compared_is_refused(stored, tmp_path, refused):
    flags, path = stored
    for flag, message in [
        ("--limit=5", "under six examples"),
        ("--seed=1", "differs in its examples"),
        ("--scorer=sudoku_units", "differs in its scorer"),
        ("--samplers=less", "has no sampler 'less'"),
        (f"--output={path}", "is an input"),
    ]:
        assert message in refused(main, *flags, f"--baseline={path}", flag)
    for text, message in [("[1]", "is no report"), ('{"format": 2}', "other has format 2")]:
        (tmp_path / "other").write_text(text)
        assert message in refused(main, *flags, f"--baseline={tmp_path}/other")


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16", "utf-16-le"])
def test_a_report_is_read_as_it_was_written_or_in_the_named_encoding(stored, tmp_path, saved_as):
    flags, path = stored
    (tmp_path / "old").write_text(path.read_text(), saved_as)
    encoding = "utf-16" if saved_as == "utf-8" else saved_as
    main(
        [*flags, f"--baseline={tmp_path}/old", f"--encoding={encoding}", f"--output={tmp_path}/new"]
    )
    assert json.loads((tmp_path / "new").read_text())["samplers"][0]["baseline"]["difference"] == 0
