"""A run folder at gs://, which is a mock."""

import pytest
from buckets import mock_buckets
from commands import TINY, json_lines, overrides

import mdlm
from mdlm.cli import sample, train
from mdlm.core.paths import location
from mdlm.training import lock

RUN = "gs://bucket/run"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    mock_buckets(monkeypatch, tmp_path)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.1)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "bucket/run"


@pytest.mark.slow
def test_a_run_trains_resumes_and_samples_in_a_bucket(book, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.5)  # A busy machine must not lose the lease.
    fields = {"data.path": book, "train.log_every": 1, "train.checkpoint_every": 2}
    flags = ["--config=text", *TINY, *overrides(fields | {"train.keep_checkpoints": 2})]
    train.main([*flags, f"--workdir={RUN}"])
    before = json_lines(stored / "metrics.jsonl")
    (stored / "checkpoints/6/commit_success.txt").unlink()  # As a job that was killed leaves it.
    (stored / ".lock").write_text("that job's")
    assert mdlm.load(RUN).origin["step"] == 4
    train.main([*flags, f"--workdir={RUN}"])
    after = json_lines(stored / "metrics.jsonl")
    assert [line["loss"] for line in after] == [line["loss"] for line in before] and len(after) == 6
    assert sorted(path.name for path in stored.glob("checkpoints/*")) == ["4", "6"]
    (stored / "checkpoints/6/ema/manifest.ocdbt").write_bytes(b"damaged")
    with pytest.raises(mdlm.InputError, match=f"{RUN}/checkpoints/6/ema/manifest.ocdbt does not"):
        mdlm.load(RUN)
    (stored / "checkpoints/6/commit_success.txt").unlink()
    assert [*stored.glob("tensorboard/events*")] and not (stored / ".lock").exists()
    sample.main([f"--checkpoint={RUN}", "--max_tokens=2", "--output=gs://bucket/out.jsonl"])
    assert len(json_lines(tmp_path / "bucket/out.jsonl")) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["bucket"]


def test_a_lease_that_is_renewed_keeps_a_second_job_out():
    with lock.locked(location(RUN)), pytest.raises(mdlm.InputError, match="another job"):
        lock.locked(location(RUN)).__enter__()
    with lock.locked(location(RUN)):
        pass


def test_a_job_that_loses_its_lease_exits(stored, monkeypatch, capsys):
    exits = []
    monkeypatch.setattr(lock.os, "_exit", exits.append)
    with lock.locked(location(RUN)):
        while not exits:
            (stored / ".lock").write_text("a newer job's")
            lock.time.sleep(0.05)
    assert exits == [2] and "lost its lease" in capsys.readouterr().err
    assert (stored / ".lock").read_text() == "a newer job's"


def test_other_object_stores_are_refused(refused):
    assert "use gs://" in refused(train.main, "--config=sudoku", "--workdir=s3://bucket/run")
