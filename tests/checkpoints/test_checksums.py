"""One flipped byte in any weights file is refused by name."""

import contextlib
import shutil

import pytest
from commands import snapshot

import mdlm
from mdlm.checkpoints.convert import exporting
from mdlm.checkpoints.convert.tensors import write_params
from mdlm.cli import sample, train


@contextlib.contextmanager
def flipped(path):
    whole = path.read_bytes()
    damaged = bytearray(whole)
    damaged[len(whole) // 2] ^= 1
    path.write_bytes(damaged)
    yield
    path.write_bytes(whole)


@pytest.fixture
def run(text_run, tmp_path):
    return shutil.copytree(text_run, tmp_path / "run")


@pytest.mark.parametrize("weights", ["ema", "raw"])
def test_every_file_of_a_step_is_verified(run, refused, weights):
    files = snapshot(run / "checkpoints/200" / weights)
    assert len(files) > 5
    for path in filter(files.get, files):
        with flipped(path):
            message = refused(sample.main, f"--checkpoint={run}", f"--weights={weights}")
        assert f"{path} does not match" in message and "--step=100" in message
    path.unlink()
    assert f"{path} is missing" in refused(
        sample.main, f"--checkpoint={run}", f"--weights={weights}"
    )


def test_the_optimiser_is_verified_on_resume_but_not_for_sampling(run, refused):
    files = snapshot(run / "checkpoints/200/progress")
    with flipped(path := max(files, key=lambda path: len(files[path]))):
        assert mdlm.load(run).origin["step"] == 200
        message = refused(train.main, f"--workdir={run}", "--config.train.steps=201")
    assert str(path) in message and f"move {run}/checkpoints/200 away" in message


def test_every_shard_of_an_export_is_verified_until_its_checksums_are_deleted(
    pretrained, tmp_path, monkeypatch, refused
):
    monkeypatch.setattr(exporting, "write_params", lambda *a: write_params(*a, shard_bytes=50_000))
    mdlm.load(pretrained("llama")).save(tmp_path)
    files = sorted(tmp_path.glob("*.safetensors"))
    assert len(files) > 2
    for path in files:
        with flipped(path):
            assert f"{path} does not match" in refused(sample.main, f"--checkpoint={tmp_path}")
    (tmp_path / "checksums.json").write_text("{")
    assert "checksums.json is damaged" in refused(sample.main, f"--checkpoint={tmp_path}")
    (tmp_path / "checksums.json").unlink()
    with flipped(max(files, key=lambda path: path.stat().st_size)):
        mdlm.load(tmp_path)
