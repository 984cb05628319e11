import json

import numpy as np
import pytest
from commands import python

from mdlm.eval.cli import main
from mdlm.eval.intervals import score_interval, student_interval
from mdlm.inference.judge import entropy as character_entropy
from mdlm.tasks import sudoku

MINE = """
from mdlm.sampling import Rule, best

class Leftmost(Rule):
    count: int = 1

    def commit(self, state, row, prediction):
        return best(-row.positions, prediction.candidates, self.count), state

def length(text, example):
    return None if example.get("odd") else len(text) / example["of"]

def broken(text, example):
    return example["missing"]
"""


@pytest.fixture
def score(tmp_path):
    def run(checkpoint, *flags):
        main(["score", f"--checkpoint={checkpoint}", f"--output={tmp_path}/report.json", *flags])
        return json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    rows = [
        {"prompt": "the quick brown fox j", "answer": "umps", "of": 8},
        {"prompt": "the quick brown fox j", "answer": "amps", "of": 8, "odd": True},
    ]
    (tmp_path / "$a_$.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["--task=$a_$.jsonl", "--max_tokens=4", "--config.temperature=0"]


def test_known_intervals():
    assert score_interval(np.zeros(20)) == pytest.approx((0, 0.161125), abs=1e-5)
    assert score_interval(np.arange(20.0) % 2) == pytest.approx((0.299298, 0.700702), abs=1e-5)
    assert score_interval(np.array([1.0, 2, 3])) == pytest.approx((-0.484138, 4.484138), abs=1e-5)
    assert student_interval(np.ones(1)) is None


def test_samplers_are_paired_on_the_same_examples(sudoku_run, score, tmp_path, capsys):
    report = score(sudoku_run, "--task=sudoku", "--samplers=confidence,confidence@steps=8/1,less")
    first, same, hasty, less = report["samplers"]
    assert (same["difference"], same["difference_interval"]) == (0, [0, 0])
    assert [(r["n"], r["passes"], r["positions"]) for r in (first, hasty)] == [
        (500, 8, 128),
        (500, 1, 16),
    ]
    assert first["interval"][0] > 0.8 and less["passes"] < 8
    assert hasty["difference"] == pytest.approx(hasty["score"] - first["score"])
    assert hasty["difference_interval"][1] < 0
    out, err = capsys.readouterr()
    assert f"{first['score']:.1%}" in out and "confidence@steps=1" in out
    assert "0/500" in err
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_every_example_counts_once_at_any_batch_size(sudoku_run, score):
    flags = "--task=sudoku", "--limit=13", "--samplers=ancestral"
    results = [score(sudoku_run, *flags, f"--batch_size={n}")["samplers"][0] for n in (1, 4, 16)]
    assert results[0]["n"] == 13
    assert results[0]["outputs"] == results[1]["outputs"] == results[2]["outputs"]


def test_a_report_is_enough_to_repeat_it(sudoku_run, score):
    flags = "--task=sudoku", "--limit=9", "--blanks=12", "--split=validation", "--seed=3"
    report = score(sudoku_run, *flags, "--samplers=less:logit@temperature=2")
    task, origin, (result,) = report["task"], report["checkpoint"], report["samplers"]
    assert report["device"] and report["precision"] and report["versions"]["jax"]
    again = score(
        origin["path"],
        *(f"--{name}={origin[name]}" for name in ("step", "weights")),
        *(f"--{name}={report[name]}" for name in ("seed", "batch_size")),
        *(f"--{name}={task[name]}" for name in ("blanks", "split", "scorer")),
        *(f"--config.{name}={value}" for name, value in result["settings"].items()),
        *(f"--task={task['name']}", f"--limit={task['n']}", "--samplers=less"),
    )
    assert (again["task"], again["samplers"][0]["outputs"]) == (task, result["outputs"])


@pytest.mark.slow
def test_min_score_is_a_gate(sudoku_run, score, tmp_path):
    flags = "--task=sudoku", "--min_score=0.8"
    assert "confidence" in python(
        "-m", "eval", "score", f"--checkpoint={sudoku_run}", *flags, "--samplers=confidence"
    )
    with pytest.raises(SystemExit, match=r"confidence@steps=1 scores 0.\d+, below"):
        score(sudoku_run, *flags, "--samplers=confidence,confidence@steps=1")
    assert (tmp_path / "report.json").exists()


def test_a_users_task_sampler_and_scorer(text_run, score, users_files):
    one, two = score(text_run, *users_files, "--samplers=mine:Leftmost@count=1/2")["samplers"]
    assert (one["score"], one["unparsed"], one["passes"], two["passes"]) == (0.5, 0, 4, 2)
    (result,) = score(text_run, *users_files, "--scorer=mine.py:length")["samplers"]
    assert (result["score"], result["unparsed"]) == (0.25, 1)


def test_a_scorer_that_raises_is_no_wrong_answer(text_run, score, users_files, capsys):
    with pytest.raises(SystemExit, match="2"):
        score(text_run, *users_files, "--scorer=mine:broken")
    assert "line 1: the scorer failed with KeyError: 'missing'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--samplers=less,nope", "unknown sampler 'nope'"),
        ("--samplers=less,steps=4", "NAME@FIELD=VALUE"),
        ("--samplers=less@treshold=1", "did you mean 'threshold'"),
        ("--samplers=json:nope", "json has no function or class 'nope'"),
        ("--samplers=os:getcwd", "return an mdlm.sampling.Rule"),
        ("--task=sudokoo", "is no file"),
        ("--blanks=17", "no room"),
        ("--scorer=exact", "no `answer` field"),
        ("--plot=a.pdf", "end it in .png"),
    ],
)
def test_bad_input(sudoku_run, refused, compiles, flag, message):
    assert message in refused(main, "score", f"--checkpoint={sudoku_run}", "--task=sudoku", flag)
    assert not {"jit(complete)", "jit(begin)"} & {*compiles}


def test_a_repair_reports_what_it_fixed_and_broke(sudoku_run, score):
    report = score(
        sudoku_run, "--task=sudoku", "--revise", "--wrong=2", "--limit=32", "--samplers=revise"
    )
    (result,) = report["samplers"]
    truths = [truth for _, truth in sudoku.random_drafts(32, 16, (2, 2), "test", 0)]
    texts = [output["text"] for output in result["outputs"]]
    left = sum(a != b for a, b in zip("".join(texts), "".join(truths), strict=True))
    assert left == 2 * 32 - result["fixed"] + result["broken"]
    assert result["fixed"] > 32
    assert result["score"] == np.mean(np.array(texts) == truths)


def test_a_judged_score_comes_with_the_entropy(text_run, score, capsys):
    flags = "--task=text", f"--judge={text_run}", "--max_tokens=16", "--limit=4"
    sober, wild = score(text_run, *flags, "--samplers=confidence@temperature=0/9")["samplers"]
    assert 0 > sober["score"] > -1 > wild["score"] and sober["entropy"] > 2
    assert "entropy" in capsys.readouterr().out
    assert [character_entropy(text) for text in ("aaaa", "abab", "")] == [0, 1, 0]
