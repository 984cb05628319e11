"""A run outlives whatever ends its job."""

import random
import time

import jax
import numpy as np
import pytest
from commands import TINY, json_lines, overrides, snapshot
from faults import limit_file_size
from jobs import Job

import mdlm
from mdlm.checkpoints.run_folder import Run
from mdlm.checkpoints.weights import read_weights, saved_steps
from mdlm.cli.train import main


@pytest.fixture
def flags(book):
    fields = {"data.path": book, "train.log_every": 1, "train.checkpoint_every": 5}
    return ["--config=text", *TINY, *overrides(fields | {"optimizer.name": "adamw"})]


@pytest.mark.slow
def test_twenty_kills_change_nothing(flags, tmp_path):
    flags, rng = (
        [*flags, "--config.train.steps=400", "--config.train.checkpoint_every=10"],
        random.Random(0),
    )
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"

    def unfinished():
        return {*killed.glob("checkpoints/*tmp*")}

    within_a_save = 0
    for number in range(20):
        job = Job("train", *flags, f"--workdir={killed}")
        job.until((killed / "run.json").exists if number == 0 else lambda job=job: "%" in job.err)
        if number:
            job.until(unfinished)
            time.sleep(rng.uniform(0, 0.05 if number % 2 else 0.6))
        job.process.kill()
        assert job.status() == -9
        within_a_save += bool(unfinished())
    assert within_a_save >= 3
    for path in (killed, unbroken):
        Job("train", *flags, f"--workdir={path}").done()
    logs = [json_lines(path / "metrics.jsonl") for path in (killed, unbroken)]
    assert [line["step"] for line in logs[0]] == list(range(1, 401))
    assert [line["loss"] for line in logs[0]] == [line["loss"] for line in logs[1]]
    for kind in ("raw", "ema"):
        weights = (read_weights(Run.read(path), 400, kind)[1] for path in (killed, unbroken))
        jax.tree.map(np.testing.assert_array_equal, *weights)


def test_a_job_killed_as_it_describes_its_folder_starts_again(flags, text_run, tmp_path):
    (tmp_path / "run.json").write_bytes((text_run / "run.json").read_bytes())
    main([*flags, f"--workdir={tmp_path}"])
    assert saved_steps(Run.read(tmp_path)) == [5, 6]


@pytest.mark.slow
def test_a_full_disk_is_one_line_and_the_earlier_checkpoints_stay(flags, tmp_path):
    flags = [*flags, "--config.train.keep_checkpoints=1", f"--workdir={tmp_path}"]
    main(flags)
    before = snapshot(tmp_path / "checkpoints/6")
    job = Job("train", *flags, "--config.train.steps=20", prepare=limit_file_size)
    assert job.status() == 2 and "Traceback" not in job.err
    assert "error: cannot save checkpoint 10" in job.err and "make room" in job.err
    assert (
        snapshot(tmp_path / "checkpoints/6") == before and mdlm.load(tmp_path).origin["step"] == 6
    )
    main([*flags, "--config.train.steps=20"])
    assert [line["step"] for line in json_lines(tmp_path / "metrics.jsonl")] == list(range(1, 21))


@pytest.mark.slow
def test_a_damaged_newest_checkpoint_stops_a_resume_until_it_is_moved(flags, tmp_path, refused):
    flags = [*flags, f"--workdir={tmp_path / 'run'}"]
    main(flags)
    for path in snapshot(tmp_path / "run/checkpoints/6/progress"):
        path.write_bytes(path.read_bytes()[:20])
    before = snapshot(tmp_path / "run/checkpoints")
    assert "checkpoint 6 of" in refused(main, *flags, "--config.train.steps=8")
    assert snapshot(tmp_path / "run/checkpoints") == before
    (tmp_path / "run/checkpoints/6").rename(tmp_path / "damaged")
    main([*flags, "--config.train.steps=8"])
    assert saved_steps(Run.read(tmp_path / "run")) == [5, 8]


@pytest.mark.slow
def test_retention_mfu_and_a_profile(flags, tmp_path):
    fields = {"train.steps": 12, "train.keep_every": 4, "train.keep_checkpoints": 2}
    fields |= {"train.peak_tflops": 0.5}
    main([*flags, *overrides(fields), "--profile", f"--workdir={tmp_path}"])
    assert saved_steps(Run.read(tmp_path)) == [4, 8, 10, 12]
    assert [*tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")]
    line = json_lines(tmp_path / "metrics.jsonl")[-1]
    matrices, attention = 2 * (4 * 32 * 32 + 3 * 32 * 64) + 32 * 258, 2 * 2 * 48 * 32
    assert line["mfu"] == pytest.approx(
        6 * (matrices + attention) * line["tokens_per_second"] / 5e11
    )
