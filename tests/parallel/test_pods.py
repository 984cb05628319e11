"""Many devices and several processes give what one device gives."""

import functools
import json
import os
import shutil
import signal

import numpy as np
import pytest
from commands import TINY, json_lines, overrides
from faults import be_late
from jobs import Job, by_hand, compile_in_a_job, free_address, two_hosts, two_pod_hosts

import mdlm
from mdlm.checkpoints.run_folder import Run
from mdlm.checkpoints.weights import read_weights, saved_steps
from mdlm.cli import sample, train
from mdlm.eval import cli as evaluation

pytestmark = pytest.mark.slow

SHAPE = {"model.width": 32, "model.layers": 2, "model.heads": 8, "model.mlp_width": 32}
SHORT = {"train.steps": 3, "train.batch_size": 8, "train.log_every": 1, "train.validate_every": 0}
SHORT |= {"optimizer.name": "adamw", "optimizer.learning_rate": 0.003, "model.unroll": False}
LAYOUTS = {  # Processes, the devices of each, and the mesh.
    "data": (1, 8, {}),
    "fsdp": (1, 8, {"mesh.fsdp": 0}),
    "tensor": (1, 8, {"mesh.tensor": 8}),
    "mixed": (1, 8, {"mesh.fsdp": 2, "mesh.tensor": 2}),
    "hosts": (2, 2, {"mesh.fsdp": 2, "mesh.tensor": 2}),
}
PROMPTS = ["the quick", "b", "fox jumps over the"]


def run_on(layout, command, *flags):
    processes, devices, mesh = LAYOUTS[layout]
    start = two_hosts if processes == 2 else lambda *a, **k: [Job(*a, **k)]
    outs = [job.done() for job in start(command, *flags, *overrides(mesh), devices=devices)]
    assert not any("trained" in out or "passes" in out.lower() for out in outs[1:])
    return outs[0]


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory, book):
    """An objective's flags, and its run."""

    @functools.cache
    def trained(name):
        path = tmp_path_factory.mktemp(name)
        if name == "text":
            recipe, fields = "text:block", SHAPE | {"data.path": book, "data.length": 32}
        elif name == "weak":
            recipe, fields = "sudoku:4x4", SHAPE | {"train.steps": 400, "train.log_every": 100}
            fields |= {"optimizer.learning_rate": 0.02}
        else:
            recipe, fields = f"sudoku:{name}", {"init": trained("weak")[1], "data.grids": 64}
            fields |= {"rollout.updates": 2, "rollout.steps": 4, "data.blanks": 4}
            fields |= {"objective.rounds": (4, 2)} if name == "distill" else {"rollout.group": 2}
        flags = [f"--config={recipe}", *overrides(SHORT | fields)]
        train.main([*flags, f"--workdir={path}"])
        return flags, path

    return trained


def column(path, name="loss"):
    return [line[name] for line in json_lines(path / "metrics.jsonl") if name in line]


def greedy(path):
    model = mdlm.load(path)
    if model.config.data.kind == "sudoku":
        return model.generate(["1..4" + "." * 12, "..2." + "." * 12], "confidence")
    return model.generate(PROMPTS, "confidence", max_tokens=20, temperature=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["text", "distill", "grpo"])
def test_every_layout_trains_as_one_device_does(on_one_device, name, layout, tmp_path):
    flags, expected = on_one_device(name)
    run_on(layout, "train", *flags, f"--workdir={tmp_path}")
    assert len(column(tmp_path)) == 3 and min(column(expected, "grad_norm")) > 0
    for measure in ("loss", "grad_norm", "reward"):
        np.testing.assert_allclose(column(tmp_path, measure), column(expected, measure), atol=1e-4)
    assert greedy(tmp_path) == greedy(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_samples_as_one_device_does(on_one_device, layout, tmp_path):
    _, path = on_one_device("text")
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    flags = [f"--checkpoint={path}", f"--input={tmp_path}/prompts.txt", "--config=confidence"]
    flags += ["--max_tokens=20", "--config.temperature=0", f"--output={tmp_path}/out.jsonl"]
    run_on(layout, "sample", *flags)
    assert json_lines(tmp_path / "out.jsonl") == [each.to_json({}) for each in greedy(path)]


def test_two_hosts_stream_and_validate_as_one_does(on_one_device, tmp_path, capsys):
    flags, path = on_one_device("text")
    streaming = [f"--checkpoint={path}", "--prompt=the", "--max_tokens=40"]
    capsys.readouterr()
    sample.main(streaming)
    assert run_on("hosts", "sample", *streaming).endswith(capsys.readouterr().out)
    flags = [*flags, "--config.train.validate_every=3", "--config.train.validation_rows=3"]
    train.main([*flags, f"--workdir={tmp_path}/one"])
    run_on("hosts", "train", *flags, f"--workdir={tmp_path}/two")
    one, two = (column(tmp_path / name, "validation_bits_per_token") for name in ("one", "two"))
    assert one and two == pytest.approx(one, abs=1e-4)
    assert json_lines(tmp_path / "two/samples.jsonl") == json_lines(tmp_path / "one/samples.jsonl")


def test_two_hosts_score_13_examples_as_one_does(on_one_device, tmp_path):
    flags = ["score", f"--checkpoint={on_one_device('weak')[1]}", "--task=sudoku", "--limit=13"]
    flags += ["--batch_size=5", "--samplers=confidence"]
    evaluation.main([*flags, f"--output={tmp_path}/one.json"])
    run_on("hosts", "eval", *flags, f"--output={tmp_path}/two.json")
    one, two = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "two"))
    assert two["mesh"] == {"data": 1, "fsdp": 2, "tensor": 2} and two["samplers"][0]["n"] == 13
    assert two["samplers"][0]["outputs"] == one["samplers"][0]["outputs"]


@pytest.mark.parametrize("layout", ["mixed", "hosts"])
def test_a_run_moves_between_one_device_and_many(on_one_device, layout, tmp_path):
    flags, _ = on_one_device("text")
    flags = [*flags, "--config.optimizer.cooldown=0"]  # So that a longer run has the same rates.
    train.main([*flags, "--config.train.steps=6", f"--workdir={tmp_path}/unbroken"])
    train.main([*flags, "--config.train.steps=2", f"--workdir={tmp_path}/run"])
    run_on(layout, "train", *flags, "--config.train.steps=4", f"--workdir={tmp_path}/run")
    assert "tensor" in (tmp_path / "run/checkpoints/4/raw/_sharding").read_text()
    shutil.move(tmp_path / "run", tmp_path / "moved")
    train.main([*flags, "--config.train.steps=6", f"--workdir={tmp_path}/moved"])
    np.testing.assert_allclose(column(tmp_path / "moved"), column(tmp_path / "unbroken"), atol=1e-4)


@pytest.fixture
def endless(book, tmp_path):
    fields = {"data.path": book, "train.steps": 10**6, "train.checkpoint_every": 20}
    fields |= {"train.log_every": 1, "optimizer.cooldown": 0, "optimizer.name": "adamw"}
    return ["--config=text", *TINY, *overrides(fields), f"--workdir={tmp_path}"]


def resumes(flags, path):
    last = saved_steps(Run.read(path))[-1] + 2
    for job in two_hosts("train", *flags, f"--config.train.steps={last}"):
        job.done()
    assert column(path, "step") == list(range(1, last + 1))
    assert all(np.isfinite(x).all() for x in read_weights(Run.read(path), last, "raw")[1].values())


@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_process_dies_the_other_fails_and_a_restart_resumes(endless, tmp_path, victim):
    address, flags = free_address(), [*endless, "--peer_timeout=10"]
    jobs = [Job("train", *flags, *by_hand(address, 0))]
    jobs.append(Job("train", *flags, *by_hand(address, 1), prepare=be_late))
    jobs[0].until((tmp_path / "checkpoints/20").exists)
    jobs[victim].process.kill()
    assert jobs[1 - victim].status(timeout=60) != 0
    assert "Traceback" not in jobs[1 - victim].err
    resumes(endless, tmp_path)


def test_sigterm_to_one_slurm_task_saves_on_both_and_a_second_job_is_kept_out(endless, tmp_path):
    address = free_address()
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    slurm |= {"JAX_COORDINATOR_PORT": address.split(":")[1], "SLURM_STEP_NUM_NODES": "1"}
    slurm |= {"JAX_COORDINATOR_BIND_ADDRESS": address}
    flags = [*endless, "--config.mesh.cluster=slurm", "--config.train.checkpoint_every=1000000"]
    jobs = [
        Job("train", *flags, environment=slurm | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})
        for rank in "01"
    ]
    jobs[0].until((tmp_path / "metrics.jsonl").exists)
    for intruder in two_hosts("train", *endless):
        assert intruder.status() != 0 and "Traceback" not in intruder.err
    os.kill(jobs[1].process.pid, signal.SIGTERM)
    assert [job.status() for job in jobs] == [1, 1]
    (step,) = saved_steps(Run.read(tmp_path))
    assert all(f"saved at step {step}." in job.err for job in jobs)
    resumes(endless, tmp_path)


@pytest.mark.parametrize(
    ("flag", "message"), [("--config.seed=1", "differ in"), ("--workdir={}/own", "do not share")]
)
def test_hosts_that_differ_are_refused(endless, tmp_path, flag, message):
    address = free_address()
    own = [[], [flag.format(tmp_path)]]
    jobs = [Job("train", *endless, *own[number], *by_hand(address, number)) for number in (0, 1)]
    assert all(job.status() != 0 for job in jobs)
    assert any(message in job.err for job in jobs)


def test_on_a_pod_without_a_cluster_only_the_first_host_writes(on_one_device, tmp_path):
    flags = [f"--checkpoint={on_one_device('text')[1]}", "--prompt=the", "--max_tokens=4"]
    jobs = two_pod_hosts("sample", *flags, f"--output={tmp_path}/{{host}}.jsonl")
    for job in jobs:
        job.done()
    assert "passes" in jobs[0].err and "passes" not in jobs[1].err
    assert [path.name for path in tmp_path.iterdir()] == ["0.jsonl"]
    assert len(json_lines(tmp_path / "0.jsonl")) == 1


def test_training_on_a_pod_without_a_cluster_is_refused_before_anything_is_written(
    endless, tmp_path
):
    for job in two_pod_hosts("train", *endless):
        assert job.status() == 2 and "add --config.mesh.cluster=tpu" in job.err
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("second", ["first", "second", None])
def test_hosts_use_a_compile_cache_only_if_they_share_it(tmp_path, second):
    address, folders = free_address(), [str(tmp_path / "first"), second and str(tmp_path / second)]
    jobs = [
        Job(compile_in_a_job, *by_hand(address, n), f"--cache={folders[n] or ''}") for n in (0, 1)
    ]
    for job in jobs:
        job.done()
    shared = second == "first"
    assert bool([*tmp_path.glob("*/*")]) == shared
    assert ("compile cache is off" in jobs[0].err) != shared
