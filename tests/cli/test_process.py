"""What a command sets up in its process."""

import os
import subprocess
import sys

import jax
import pytest
from commands import ROOT

from mdlm.cli.process import keep_compiled_programs

PROGRAM = """
import collections, sys, jax
from mdlm.cli.sample import main
seen = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: seen.update([event.split("/")[-1]]))
main(sys.argv[1:])
print(seen["compile_requests_use_cache"], seen["cache_hits"])
"""


def start(run, cache):
    """The text, the programs asked for, and those of them that the cache had."""
    mine = ("JAX_COMPILATION_CACHE", "JAX_PERSISTENT_CACHE")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(mine)}
    command = [sys.executable, "-c", PROGRAM, f"--checkpoint={run}", "--max_tokens=4"]
    environment |= {"MDLM_CACHE": str(cache), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (0, 1), done.stderr
    text, *counts = done.stdout.rsplit(maxsplit=2)
    return text, *map(int, counts)


@pytest.mark.slow
def test_a_second_start_compiles_nothing(text_run, tmp_path):
    text, asked, found = start(text_run, tmp_path)
    assert asked > found
    assert start(text_run, tmp_path) == (text, asked, asked)


def test_a_cache_that_cannot_be_written_is_left_out(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MDLM_CACHE", str(tmp_path / "file"))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        keep_compiled_programs()
        assert jax.config.jax_compilation_cache_dir is None
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
