"""The real training command."""

import importlib
import json
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import TINY, TINY_FIELDS, json_lines, overrides, python, snapshot

import mdlm
from mdlm.checkpoints.run_folder import Run
from mdlm.checkpoints.weights import read_weights, saved_steps
from mdlm.cli.train import main
from mdlm.configs import recipe_names
from mdlm.tasks import task_of
from mdlm.training.lock import locked
from mdlm.training.logs import Logs
from mdlm.training.step import Trainer

OFTEN = overrides({"train.log_every": 2, "train.checkpoint_every": 3, "model.dtype": "float32"})


@pytest.fixture(scope="module")
def flags(book):
    return ["--config=text", f"--config.data.path={book}", *TINY, *OFTEN]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken")
    main([*flags, f"--workdir={path}"])
    return path


def metrics(path):
    return [
        line | {"tokens_per_second": 0, "input_wait": 0}
        for line in json_lines(path / "metrics.jsonl")
    ]


def weights(path, kind="ema"):
    return read_weights(Run.read(path), None, kind)[1]


def assert_same_run(path, other):
    assert metrics(path) == metrics(other)
    for kind in ("raw", "ema"):
        jax.tree.map(np.testing.assert_array_equal, weights(path, kind), weights(other, kind))


def test_training_learns_and_logs(text_run):
    lines = json_lines(text_run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [50, 100, 150, 200]
    assert lines[-1]["loss"] < lines[0]["loss"] / 2
    assert lines[-1]["validation_bits_per_token"] < lines[1]["validation_bits_per_token"]
    assert [line["step"] for line in json_lines(text_run / "samples.jsonl")] == [100, 100, 200, 200]
    (events,) = (text_run / "tensorboard").iterdir()
    assert all(tag in events.read_bytes() for tag in (b"loss", b"sample/0"))


def test_a_killed_run_resumes_bit_for_bit(flags, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoints/6").rename(tmp_path / "checkpoints/6.orbax-checkpoint-tmp")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    main([*flags, f"--workdir={tmp_path}"])
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_run_resumes(flags, unbroken, tmp_path, monkeypatch, number):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="saved at step 3"):
        scalars = Logs.scalars
        patch.setattr(Logs, "scalars", lambda *a: (scalars(*a), signal.raise_signal(number)))
        main([*flags, "--config.train.checkpoint_every=100", f"--workdir={tmp_path}"])
    main([*flags, f"--workdir={tmp_path}"])
    assert_same_run(tmp_path, unbroken)


def test_a_finished_run_stays_as_it_is_and_can_be_extended(flags, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    before = snapshot(tmp_path)
    main([*flags, f"--workdir={tmp_path}"])
    assert snapshot(tmp_path) == before
    more = overrides({"train.steps": 9, "train.keep_checkpoints": 2})
    main([*flags, *more, f"--workdir={tmp_path}"])
    assert saved_steps(Run.read(tmp_path)) == [6, 9]


def test_a_nan_stops_the_run_and_is_never_saved(flags, tmp_path, monkeypatch, capsys):
    def poisoned(self, state, *train_batch, step=Trainer.step):
        head = jnp.where(state.step == 2, jnp.nan, state.params["head"])
        return step(self, state._replace(params=state.params | {"head": head}), *train_batch)

    monkeypatch.setattr(Trainer, "step", poisoned)
    with pytest.raises(SystemExit, match="2"):
        main([*flags, "--config.train.checkpoint_every=2", f"--workdir={tmp_path}"])
    assert "diverged at step 3" in capsys.readouterr().err
    assert saved_steps(Run.read(tmp_path)) == [2]
    assert all(np.isfinite(x).all() for x in weights(tmp_path).values())


@pytest.mark.slow
def test_muon_in_micro_batches_on_four_devices_trains_as_on_one(flags, unbroken, tmp_path):
    mesh = overrides({"mesh.fsdp": 2, "mesh.tensor": 2, "train.accumulation": 2})
    python("train.py", *flags, *mesh, f"--workdir={tmp_path / 'run'}", devices=4)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    for line, expected in zip(metrics(moved), metrics(unbroken), strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    for name, value in weights(moved).items():
        np.testing.assert_allclose(value, weights(unbroken)[name], atol=1e-3)
    layout = (moved / "checkpoints/6/raw/_sharding").read_text()
    assert "fsdp" in layout and "tensor" in layout
    main([*flags, "--config.train.steps=7", f"--workdir={moved}"])
    assert mdlm.load(moved).origin["step"] == 7


RECIPES = [
    f"{name}:{variant}"
    for name in recipe_names()
    for variant in ["", *getattr(importlib.import_module(f"mdlm.configs.{name}"), "VARIANTS", [])]
    if variant != "drafter"  # It needs a target, and has tests of its own.
]


@pytest.fixture(scope="module")
def arithmetic_run(tmp_path_factory):
    path, fields = tmp_path_factory.mktemp("sums"), {"model.layers": 1, "data.problems": 64}
    fields |= {"train.steps": 2, "train.validate_every": 0, "optimizer.name": "adamw"}
    main(["--config=arithmetic:block", f"--workdir={path}", *overrides(fields)])
    return path


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_saves_and_samples(recipe, book, tmp_path, request):
    fields = {"train.steps": 2, "train.validate_every": 0, "data.grids": 64, "data.problems": 64}
    name, _, variant = recipe.partition(":")
    fields |= {"model.layers": 1, "model.unroll": False, "optimizer.name": "adamw"}
    fields |= {"data.path": book} if name not in ("sudoku", "arithmetic") else {}
    if name in ("lm1b", "openwebtext", "text8"):
        fields |= TINY_FIELDS | {"data.tokenizer": "chars", "data.validation_path": ""}
    if variant in ("reflect", "distill", "trajectory", "grpo", "lora", "edit"):
        del fields["model.layers"]
        fields |= {"init": request.getfixturevalue(f"{name}_run"), "rollout.updates": 2}
        fields |= {"task.judge": fields["init"]} if recipe == "text:grpo" else {}
    main([f"--config={recipe}", f"--workdir={tmp_path}", *overrides(fields)])
    model = mdlm.load(tmp_path)
    (generation,) = model.generate(task_of(model.config).empty_prompt)
    assert generation.tokens and generation.passes <= generation.positions


@pytest.mark.slow
def test_a_users_config_file_with_the_other_options(book, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from mdlm.configs import text\n"
        "def get_config(variant):\n"
        "    config = text.get_config()\n"
        "    config.optimizer.update(name=variant, ema=0.0, clip_norm=0.0, weight_decay=0.1)\n"
        "    config.model.update(kv_heads=1, remat=True, unroll=False, dtype='bfloat16')\n"
        "    config.data.update(tokenizer='chars', prompt_length=4, held_out=0.0)\n"
        "    config.objective.schedule = 'cosine'\n"
        "    return config\n"
    )
    flags = [f"--config={tmp_path}/mine.py:adamw", "--config.data.path", str(book), *TINY]
    for steps in (30, 60):
        more = overrides({"train.steps": steps, "train.validate_every": 60})
        main([*flags, *more, f"--workdir={tmp_path / 'run'}"])
    lines = json_lines(tmp_path / "run/metrics.jsonl")
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert mdlm.load(tmp_path / "run").origin["weights"] == "raw"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=txet", "did you mean 'text'"),
        ("--config=sudoku:5x5", "no variant '5x5'"),
        ("--config=text:big", "no variant 'big'"),
        ("--config=gone.py", "gone.py does not exist"),
        ("--config.train.stpes=5", "did you mean 'train.steps'"),
        ("--config.train.steps=many", "train.steps is 'many'; set it to a whole number"),
        ("--config.train.steps=0", "more than 0"),
        ("--config.optimizer.name=sgd", "adamw, muon"),
        ("--config.model.heads=3", "a multiple of 6"),
        ("--config.model.position_features=(1,2)", "one for each position"),
        ("--config.mesh.fsdp=7", "does not divide"),
        ("--config.train.accumulation=3", "train.batch_size=9"),
        ("--config.data.path=", "--config.data.path to a text file"),
        ("--config.data.path=gone.txt", "cannot read gone.txt"),
        ("--config.data.length=9999", "less than one row"),
        ("--config.data.tokenizer=byte", "use bytes, chars"),
        ("--config.sampler.name=les", "did you mean 'less'"),
        ("--config.sampler.less.treshold=0.5", "did you mean 'threshold'"),
        ("--config=text:reflect", "set --config.init"),
        ("--config.init=gone", "gone does not exist"),
        ("--config.model.history=true", "use a :reflect recipe"),
        ("--config.objective.prompt_dropout=0.1", "no prompt to hide"),
        ("--wokdir=x", "did you mean '--workdir'"),
    ],
)
def test_bad_input_is_refused_before_any_work(flags, tmp_path, refused, compiles, flag, message):
    assert message in refused(main, *flags, flag, f"--workdir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()
    assert not compiles


def test_a_run_folder_is_safe_from_other_runs(flags, unbroken, tmp_path, refused):
    before, flags = snapshot(unbroken), [*flags, f"--workdir={unbroken}"]
    (tmp_path / "other.txt").write_text("other text " * 50)
    assert "model.width was 32 and is now 64" in refused(main, *flags, "--config.model.width=64")
    assert "other data" in refused(main, *flags, f"--config.data.path={tmp_path}/other.txt")
    assert "past train.steps=3" in refused(main, *flags, "--config.train.steps=3")
    with locked(unbroken):
        assert "another job" in refused(main, *flags, "--config.train.steps=9")
    assert snapshot(unbroken) == before
    (tmp_path / "metrics.jsonl").write_text("somebody else's")
    assert "not from mdlm" in refused(main, *flags, f"--workdir={tmp_path}")


def test_a_checkpoint_that_does_not_fit_is_refused_by_name(unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "run.json").read_text())
    model = stored["config"]["model"]
    for change, message in [
        ({"mlp_width": 8}, "layers.down.kernel"),
        ({"position_features": [[0]] * 48}, "features is absent"),
    ]:
        stored["config"]["model"] = model | change
        (tmp_path / "run.json").write_text(json.dumps(stored))
        with pytest.raises(mdlm.InputError, match=message):
            mdlm.load(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps(stored | {"format": 99}))
    with pytest.raises(mdlm.InputError, match="format 99"):
        mdlm.load(tmp_path)


def test_a_damaged_checkpoint_is_named_and_the_one_before_loads(unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    for path in snapshot(tmp_path / "checkpoints/6/ema/ocdbt.process_0"):
        path.write_bytes(b"")
    with pytest.raises(mdlm.InputError, match=r"checkpoint 6 .* is damaged"):
        mdlm.load(tmp_path)
    assert mdlm.load(tmp_path, step=3).origin["step"] == 3


def test_a_state_that_cannot_fit_is_refused_before_it_is_allocated(flags, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*flags, f"--config.model.width={2**22}", f"--workdir={tmp_path}"])
    message = capsys.readouterr().err.splitlines()[-1]
    assert "out of memory: the training state takes" in message and "mesh.fsdp" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "setting"),
    [
        ("programs.Programs.init", "mesh.fsdp"),
        ("rollouts.RolloutCollector.__call__", "train.batch_size"),
        ("programs.Programs.step", "train.accumulation"),
        ("validation.validate", "train.validation_rows"),
    ],
)
def test_running_out_of_memory_names_the_setting(
    flags, tmp_path, monkeypatch, capsys, where, setting
):
    monkeypatch.setattr(f"mdlm.training.{where}", lambda *_: jnp.zeros((2**24,) * 2).sum().item())
    with pytest.raises(SystemExit, match="2"):
        main([*flags, "--config.train.validate_every=1", f"--workdir={tmp_path}"])
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: out of memory") and f"--config.{setting}" in message
