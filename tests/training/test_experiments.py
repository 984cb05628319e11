"""The best checkpoint, comparing runs, callbacks, and the conveniences of `train.py`."""

import json
import shutil

import pytest
from commands import ROOT, TINY_FIELDS, json_lines, overrides, python

import mdlm
from mdlm.cli import train
from mdlm.configs import text
from mdlm.core.config import complete
from mdlm.eval import cli as evaluation
from mdlm.training.recipe import load_recipe


class Recorder(mdlm.Callback):
    def __init__(self):
        self.events = []

    def on_start(self, config, workdir, step):
        self.events.append(step)

    def on_metrics(self, step, metrics):
        self.events.append({"step": step, **metrics})

    def on_end(self):
        self.events.append("end")


def kept(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir())


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(book, tmp_path, monkeypatch, capsys):
    bits = iter([5.0, 3.0, 4.0, 3.5, 3.2, 3.1])
    measured = lambda *_: ({"validation_bits_per_token": next(bits)}, [])  # noqa: E731
    monkeypatch.setattr("mdlm.training.validation.validate", measured)
    fields = {"data.path": book, "train.validate_every": 1, "train.keep_checkpoints": 1}
    fields, recorder = TINY_FIELDS | fields | {"train.steps": 4}, Recorder()
    model = mdlm.train(text.get_config(), str(tmp_path), fields, callbacks=[recorder])
    assert kept(tmp_path) == [2, 4] and model.origin["step"] == 4
    assert recorder.events == [0, *json_lines(tmp_path / "metrics.jsonl"), "end"]

    train.main([f"--workdir={tmp_path}", "--config.train.steps=6"])
    assert kept(tmp_path) == [2, 6] and mdlm.load(tmp_path, step="best").origin["step"] == 2
    printed = capsys.readouterr().out
    assert "validation_bits_per_token: 3.1\n" in printed and "was 3, at step 2" in printed

    shutil.rmtree(tmp_path / "checkpoints/2")
    assert mdlm.load(tmp_path, step="best").origin["step"] == 6
    assert "Step 2 was better" in capsys.readouterr().err


def test_compare_shows_what_differs_with_the_best_run_first(text_run, tmp_path, capsys, refused):
    other = shutil.copytree(text_run, tmp_path / "$other$")
    stored, lines = (
        json.loads((other / "run.json").read_text()),
        json_lines(other / "metrics.jsonl"),
    )
    stored["config"]["optimizer"]["learning_rate"] = 0.5
    lines[0]["validation_bits_per_token"] = 0.001
    (other / "run.json").write_text(json.dumps(stored))
    (other / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines) + '{"step')
    evaluation.main(["compare", str(text_run), str(other), f"--plot={tmp_path}/curves.png"])
    header, _, first, second = map(str.split, capsys.readouterr().out.splitlines())
    assert header[:3] == ["run", "optimizer.learning_rate", "steps"]
    assert first == [str(other), "0.5", "200", "0.001", "50", "(deleted)"]
    assert second[:3] == [str(text_run), "0.02", "200"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "no run has" in refused(evaluation.main, "compare", other, "--metric=validation_score")


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_offline(book, tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    fields = {"data.path": book, "train.callbacks": "wandb", "train.validate_every": 6}
    python(
        "train.py", "--config=text", *overrides(TINY_FIELDS | fields), f"--workdir={tmp_path}/run"
    )
    (log,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    (line,) = json_lines(tmp_path / "run/metrics.jsonl")
    assert (tmp_path / "run/wandb.id").read_text() in log.name
    assert all(x.encode() in log.read_bytes() for x in (repr(line["loss"]), "optimizer.ema"))
    assert [*log.parent.glob("files/media/table/samples*")]


def test_help_lists_the_recipes_and_print_config_shows_real_values(capsys, refused, tmp_path):
    with pytest.raises(SystemExit):
        train.main(["--help"])
    assert "sudoku       :4x4 :long" in capsys.readouterr().out
    train.main(["--config=sudoku:4x4", "--config.seed=3", "--print_config"])
    assert {"train.steps = 700", "seed = 3"} < {*capsys.readouterr().out.splitlines()}
    assert "no run to resume" in refused(train.main, f"--workdir={tmp_path}")


def test_a_changed_setting_points_to_init(text_run, refused):
    message = refused(train.main, f"--workdir={text_run}", "--config.optimizer.ema=0.5")
    assert f"--config.init={text_run}" in message


@pytest.mark.parametrize(
    ("field", "hint"),
    [
        ("optimizer.lr", "did you mean 'optimizer.learning_rate'"),
        ("lr", "did you mean 'optimizer.learning_rate'"),
        ("trian.steps", "did you mean 'train.steps'"),
        ("optimizer.warmup", "did you mean 'optimizer.warmup_steps'"),
        ("optimizer.momentum", "--print_config lists them all"),
    ],
)
def test_only_a_close_name_is_suggested(field, hint):
    with pytest.raises(mdlm.InputError, match=hint):
        complete({field: 1})


def test_a_run_from_before_its_recipe_had_dropout_keeps_none():
    found = [load_recipe("text8", {}, x).model.dropout for x in (None, ROOT / "tests/frozen/run")]
    assert found == [0.1, 0.0]
