"""`mdlm-eval check` finds faults, records them, and keeps private details out of its report."""

import getpass
import json
import platform
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mdlm.eval.bench import timing
from mdlm.eval.check import attention, outcome, run, samplers, speed, training
from mdlm.eval.check.machine import redact
from mdlm.eval.check.outcome import CheckFailed
from mdlm.eval.cli import main
from mdlm.model import attention as model_attention
from mdlm.sampling import rules
from mdlm.training.checkpoints import Checkpoints


def test_a_failure_is_recorded_without_private_details_and_the_other_checks_run(
    tmp_path, monkeypatch
):
    output, midway = tmp_path / "check.json", {}

    def broken():
        midway.update(json.loads(output.read_text())["checks"])
        raise OSError(f"{getpass.getuser()} on {platform.node()} cannot read {Path.home()}/notes")

    monkeypatch.setattr(training, "resume", broken)
    with pytest.raises(SystemExit, match=r"^failed: training/resume$"):
        main(["check", "--only=training,precision/float32", f"--output={output}"])
    report = json.loads(output.read_text())
    assert (report["format"], report["passed"]) == (1, False)
    assert [x["status"] for x in midway.values()] == ["started", "not run"]
    failed, passed = report["checks"].values()
    assert failed["error"] == "OSError: <user> on <host> cannot read <path>"
    assert passed["status"] == "passed" and passed["figures"]["error"] < 1e-4
    assert str(Path.home()) not in output.read_text()


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("no file '/home/a b/c.txt' here", "no file <path> here"),
        ("--xla_dump_to=/data/x --other=1", "--xla_dump_to=<path> --other=1"),
        (r"see gs://bucket/run, C:\Users\x or 10.0.0.7:80", "see <path>, <path> or <address>:80"),
        ("jit(step)/dot_general needs 1/2", "jit(step)/dot_general needs 1/2"),
    ],
)
def test_paths_and_addresses_are_redacted(text, public):
    assert redact(text) == public


def test_an_unknown_check_is_refused(refused):
    assert "did you mean 'samplers/less'" in refused(main, "check", "--only=samplers/les")


def test_one_wrong_position_or_a_nan_is_beyond_the_tolerance():
    expected = np.ones((1000, 4))
    found = np.vstack([2 * expected[:1], expected[1:]])
    assert outcome.relative_error(found, expected) == 1
    with pytest.raises(CheckFailed, match="error is nan"):
        outcome.within(0.1, {"error": outcome.relative_error(found * np.nan, expected)})


def test_attention_fails_if_it_attends_to_one_padded_slot(monkeypatch):
    case, attend = attention.CASES["left_padding"], model_attention.attend
    assert attention.compare("dense", "bfloat16", case)["output_error"] > 1e-4

    def leaking(q, own, cached, pattern, config):
        query = pattern.query._replace(present=pattern.query.present.at[:, 0].set(True))
        return attend(q, own, cached, pattern._replace(query=query), config)

    monkeypatch.setattr(model_attention, "attend", leaking)
    with pytest.raises(CheckFailed, match="output_error"):
        attention.compare("dense", "bfloat16", case)


def test_every_built_in_sampler_has_a_check_and_a_model_that_fits():
    assert {f"samplers/{name}" for name in rules.names()} <= run.select("samplers").keys()
    kinds = {name: samplers.fitting_kind(name) for name in rules.names()}
    assert (kinds["less"], kinds["ar"], kinds["gemma"]) == ("tiny-sudoku", "hybrid", "gemma")


@pytest.mark.slow
def test_a_resumed_run_that_loses_its_optimizer_state_fails(monkeypatch):
    restore = Checkpoints.restore

    def forgetful(*arguments):
        state = restore(*arguments)
        return state._replace(optimizer=jax.tree.map(jnp.zeros_like, state.optimizer))

    monkeypatch.setattr(Checkpoints, "restore", forgetful)
    monkeypatch.setattr(training, "_SAVED", 55)
    monkeypatch.setattr(training, "_STEPS", 60)
    with pytest.raises(CheckFailed, match="error is") as failure:
        training.resume()
    assert failure.value.figures["error"] > 0.1  # A GPU's tolerance.


@pytest.mark.slow
def test_a_working_machine_passes_and_its_mfu_is_against_the_measured_peak(tmp_path, monkeypatch):
    tiny = {"model.width": 32, "model.heads": 2, "model.layers": 1, "optimizer.name": "adamw"}
    monkeypatch.setattr(speed, "workload", lambda: speed.Workload(tiny, 258, 2, 64, 1, 64))
    monkeypatch.setattr(speed, "peak_tflops", lambda: 0)
    for name in ("LEAST_SECONDS", "REST_SECONDS"):
        monkeypatch.setattr(timing, name, 0)
    only = "samplers/threshold,samplers/ar,precision/bfloat16,speed"
    main(["check", f"--only={only}", f"--output={tmp_path}/check.json"])
    report = json.loads((tmp_path / "check.json").read_text())
    assert report["passed"] and len(report["checks"]) == 6
    figures = {name: check["figures"] for name, check in report["checks"].items()}
    for measured in (figures["speed/training"], figures["speed/sampling"]):
        assert measured["peak_source"] == "measured matmul throughput"
        assert measured["mfu"] == measured["tflops"] / figures["speed/matmul"]["tflops"]
