"""Long jobs of sampling: they keep what is finished, resume, and hold few prompts."""

import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import pytest
from commands import ROOT, json_lines, python

from mdlm.cli.sample import main
from mdlm.inference import bulk
from mdlm.tasks import sudoku


@pytest.fixture
def job(sudoku_run, tmp_path, monkeypatch):
    """Prompts repeat and are sampled, so a row that lost count of its repeats would change."""
    monkeypatch.chdir(tmp_path)

    def flags(count, *more, padding=0):
        puzzles = sudoku.random_puzzles(count // 2, 16, 12, "train", 0) * 2
        rows = (f"{number:0{padding}},{puzzle}\n" for number, puzzle in enumerate(puzzles))
        (tmp_path / "in.csv").write_text("id,prompt\n" + "".join(rows))
        files = "--input=in.csv", "--output=out.jsonl"
        return [f"--checkpoint={sudoku_run}", "--config=ancestral", *files, *more]

    return flags


def interrupted(flags, monkeypatch, after):
    def add(self, results):
        if self.count >= after:
            raise KeyboardInterrupt
        original(self, results)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        original = bulk.Results.add
        patch.setattr(bulk.Results, "add", add)
        main(flags)


def test_an_interrupted_job_keeps_its_results_and_goes_on(job, tmp_path, monkeypatch, capsys):
    flags, out = job(22, "--batch_size=4"), tmp_path / "out.jsonl"
    main(flags)
    whole = json_lines(out)
    interrupted(flags, monkeypatch, after=0)
    assert json_lines(out) == whole
    interrupted(flags, monkeypatch, after=12)
    assert json_lines(out) == whole[:12] and "12 are in out.jsonl" in capsys.readouterr().err
    assert json_lines("out.jsonl.unfinished.old") == whole
    # The first line shows whether it is made again, and the last is cut as by a kill.
    out.write_bytes(out.read_bytes().replace(b'"filled"', b'"marked"', 1)[:-9])
    main([*flags, flags[0] + "/."])
    assert json_lines(out) == [whole[0] | {"finish": "marked"}, *whole[1:]]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.jsonl"]


def test_a_job_resumes_after_an_upgrade_that_adds_a_setting(job, tmp_path, monkeypatch, capsys):
    interrupted(job(22, "--batch_size=4"), monkeypatch, after=4)
    marker = tmp_path / "out.jsonl.unfinished"
    stored = json.loads(marker.read_text())
    del stored["sampler"]["settings"]["top_k"], stored["checkpoint"][1]["data.chat_template_kwargs"]
    marker.write_text(json.dumps(stored))
    main(job(22, "--batch_size=4"))
    assert "has 4 of 22 already" in capsys.readouterr().err


def test_another_job_leaves_unfinished_results_alone(job, tmp_path, monkeypatch, refused):
    interrupted(job(22, "--batch_size=4"), monkeypatch, after=4)
    kept = (tmp_path / "out.jsonl").read_bytes()
    for flag, part in [("--seed=1", "seed"), ("--config.steps=3", "sampler")]:
        assert f"differs in its {part};" in refused(main, *job(22, flag))
    assert "differs in its prompts;" in refused(main, *job(20))
    assert (tmp_path / "out.jsonl").read_bytes() == kept
    (tmp_path / "out.jsonl.unfinished").unlink()
    main(job(20, "--batch_size=4"))
    assert [line["id"] for line in json_lines("out.jsonl")] == [*map(str, range(20))]


def test_two_jobs_do_not_share_a_file(job, refused):
    with bulk.Results("out.jsonl", {}, 1):
        assert "another job is writing" in refused(main, *job(2))


def test_pipes_serve_as_input_and_output(sudoku_run):
    (source, feed), (drain, sink) = os.pipe(), os.pipe()
    with open(feed, "w") as file:  # noqa: PTH123
        file.write(("." * 16 + "\n") * 4)
    files = f"--input=/dev/fd/{source}", f"--output=/dev/fd/{sink}"
    main([f"--checkpoint={sudoku_run}", "--config=ancestral", *files])
    assert os.read(drain, 10_000).count(b'"filled"') == 4


def test_a_redirected_stdout_keeps_what_it_had(job, tmp_path):
    with (tmp_path / "log").open("a") as log:
        print("{}", file=log, flush=True)
        main(job(4, f"--output=/dev/fd/{log.fileno()}"))
    assert len(json_lines("log")) == 5


def test_ten_times_the_prompts_take_the_same_memory(job):
    def peak(count):
        flags = job(count, "--batch_size=4", padding=50_000)
        tracemalloc.start()
        main(flags)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    main(job(8, "--batch_size=4"))
    assert peak(120) < peak(12) + 1e6  # The input grows by 5.4 MB.


@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_file(job, tmp_path):
    flags, out = job(1500, "--batch_size=4"), tmp_path / "out.jsonl"
    with subprocess.Popen([sys.executable, ROOT / "sample.py", *flags]) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and out.read_text().count("\n") < 1500
    python(ROOT / "sample.py", *flags, cwd=tmp_path)
    resumed = out.read_bytes()
    python(ROOT / "sample.py", *flags, cwd=tmp_path)
    assert out.read_bytes() == resumed
