"""A write that fails names its file, and keeps what was there."""

import errno
import sys
from pathlib import Path

import pytest

from mdlm.cli import sample, train
from mdlm.core.writing import write_file

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path, monkeypatch):
    def fill(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    write_file(path := tmp_path / "report.json", "old")
    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(OSError) as failure:
        write_file(path, "new")
    assert failure.value.filename == str(path)
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"


@needs_full_device
def test_a_full_results_file_is_named(text_run, capsys):
    with pytest.raises(SystemExit, match="2"):
        sample.main([f"--checkpoint={text_run}", "--max_tokens=1", "--output=/dev/full"])
    assert "cannot write /dev/full (No space left on device); make room" in capsys.readouterr().err


@needs_full_device
def test_a_full_standard_output_is_named(capsys, monkeypatch):
    with pytest.raises(OSError), Path("/dev/full").open("w") as full:  # Closing it fails too.
        monkeypatch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit, match="2"):
            train.main(["--config=text", "--print_config"])
    assert "cannot write the standard output (No space" in capsys.readouterr().err
