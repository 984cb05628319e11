"""A user's objective, noise schedule, data source and task."""

import json
import shutil

import jax
import numpy as np
import pytest
from commands import ROOT, TINY, TINY_FIELDS, json_lines, overrides
from models import run_of

import mdlm
from mdlm.cli import export, sample, train
from mdlm.data.rows import Batch
from mdlm.eval import cli as evaluation
from mdlm.objectives.choose import make_objective
from mdlm.training.recipe import load_recipe

OWN = """
import pathlib

from mdlm.sampling.rules.threshold import Threshold

pathlib.Path(__file__).with_name("imported").touch()


class Eager(Threshold):
    pass


def counting(lines=40, word="1"):
    for i in range(lines):
        yield f"{word} {i % 4} {word}"


def numbers():
    yield from range(3)


def needs_more(size):
    return []


def power(t, exponent=2.0):
    return t**exponent


def falling(t):
    return 1 - t


class Scalar:
    def corrupt(self, key, batch, context):
        return batch

    def loss(self, model, batch):
        return 1.0


class Broken(Scalar):
    def loss(self, model, batch):
        return batch.token
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN + f"# {tmp_path}")
    shutil.copy(ROOT / "examples/cloze.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_only_training_imports_the_code_that_a_config_names(here, capsys, refused):
    fields = {"objective.name": "cloze.py:Cloze", "objective.rate": 0.3, "model.dropout": 0.1}
    fields |= {"data.source": "own.py:counting", "source.lines": 400, "source.word": "7"}
    fields |= {"sampler.name": "own.py:Eager", "train.log_every": 3}
    model = mdlm.train("text", "run", TINY_FIELDS | fields)
    assert (model.config.objective.rate, model.config.source.word) == (0.3, "7")
    first, last = json_lines("run/metrics.jsonl")
    assert last["loss"] < first["loss"]

    (here / "imported").unlink()
    (here / "cloze.py").unlink()
    (here / "own.py").write_text(OWN)  # Its text differs, so importing it would run it again.
    export.main(["--checkpoint=run", "--output=export"])
    for path in ("run", "export"):
        sample.main([f"--checkpoint={path}", "--prompt=7", "--max_tokens=4"])
    assert "Using confidence" in capsys.readouterr().err
    assert "only training runs" in refused(evaluation.main, "likelihood", "--checkpoint=run")
    mdlm.make_loss(mdlm.load("export"), "masked")
    assert not (here / "imported").exists()


def test_a_schedules_weight_is_the_derivative_of_its_log(here):
    fields = {
        "objective.schedule": "own.py:power",
        "schedule.exponent": "3",
        "objective.min_t": "0.5",
    }
    config = load_recipe("text", fields | {"objective.max_t": "0.5"}, None)
    objective = make_objective(config, run_of("full").tokenizer)
    noised = objective.corrupt(jax.random.key(0), Batch.of(np.zeros((64, 256), int)))
    np.testing.assert_allclose(noised.weight, 3 / 0.5, rtol=1e-5)
    assert float(noised.masked.mean()) == pytest.approx(0.125, abs=0.01)


def test_a_classs_default_gives_way_to_the_recipe_and_to_an_override(here):
    (here / "half.py").write_text("def half(max_t=0.5, other=None): ...")
    named = {"objective.name": "half.py:half"}
    cases = ("text", {}), ("sudoku", {}), ("text", {"objective.max_t": "1"})
    found = [load_recipe(spec, named | own, None).objective.max_t for spec, own in cases]
    assert found == [0.5, 0.7, 1.0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"objective.name": "cloze.py:Cloze", "objective.rat": 1}, "mean 'objective.rate'"),
        ({"objective.name": "cloze.py:Cloze", "objective.rate": "x"}, "set it to a number"),
        ({"objective.name": "cloze.py:Close"}, "no function or class 'Close'"),
        ({"objective.name": "gone.py:Cloze"}, "loading gone.py failed"),
        ({"objective.name": "own.py:numbers"}, "is no objective"),
        ({"objective.name": "own.py:Scalar"}, "return a sum and a count"),
        ({"objective.name": "own.py:Broken"}, "'token' at own.py:44"),
        ({"objective.rate": 0.1}, "unknown config field 'objective.rate'"),
        ({"objective.schedule": "own.py:falling"}, "is no noise schedule"),
        ({"data.source": "own.py:numbers"}, "record 1 of own.py:numbers is 0"),
        ({"data.source": "own.py:needs_more"}, "set --config.source.size"),
        ({"data.source": "own.py:needs_more", "source.size": 3}, "gave no records"),
        ({"data.source": "", "data.path": "own.py:counting"}, "name code in data.source"),
        ({"data.kind": "own.py:numbers"}, "is no task"),
        ({"train.callbacks": "wand"}, "did you mean 'wandb'"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(here, refused, fields, message):
    flags = overrides({"data.source": "own.py:counting"} | fields)
    assert message in refused(train.main, "--config=text", *TINY, *flags, "--workdir=run")
    assert not (here / "run").exists()


@pytest.mark.slow
def test_a_task_from_a_file_trains_and_is_scored(here):
    shutil.copy(ROOT / "examples/reverse.py", here)
    fields = {"data.kind": "reverse.py:Reverse", "task.letters": 4, "data.problems": 2000}
    fields |= {"data.length": 16, "train.steps": 400}
    fields |= {"train.batch_size": 32, "optimizer.learning_rate": 0.01}
    train.main(["--config=arithmetic", *TINY, *overrides(fields), "--workdir=run"])
    flags = "--checkpoint=run", "--task=reverse.py:Reverse", "--limit=32", "--output=report"
    evaluation.main(["score", *flags])
    (result,) = json.loads((here / "report").read_text())["samplers"]
    assert result["score"] > 0.8 and len(result["outputs"][0]["prompt"]) == 5
    (here / "reverse.py").unlink()
    assert len(mdlm.load("run").generate("abcd=")[0].text) == 4
