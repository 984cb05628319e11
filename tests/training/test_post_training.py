"""Distillation and GRPO through the real commands."""

import json
import shutil

import jax
import numpy as np
import pytest
from commands import TINY, json_lines, overrides, python, snapshot

import mdlm
from mdlm.checkpoints.run_folder import Run
from mdlm.checkpoints.weights import read_weights, saved_steps
from mdlm.cli.train import main
from mdlm.eval import cli as evaluate

SHORT = {"data.grids": 200, "train.batch_size": 4, "train.log_every": 2, "train.validate_every": 0}
SHORT |= {"train.validation_rows": 8, "optimizer.name": "adamw", "model.dtype": "float32"}
ROUNDS = {"objective.rounds": "(4,2,1)", "train.steps": 9, "rollout.updates": 2}


def train(recipe, workdir, fields):
    main([f"--config={recipe}", f"--workdir={workdir}", *overrides(fields)])
    return workdir


def weights(path, kind, step=None):
    return read_weights(Run.read(path), step, kind)[1]


def assert_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def logged(path):
    lines = json_lines(path / "metrics.jsonl")
    return [line | {"tokens_per_second": 0, "input_wait": 0} for line in lines]


def cut_back(path, copy, step):
    """The folder as a job that was killed after `step` would have left it, logs aside."""
    shutil.copytree(path, copy)
    for later in saved_steps(Run.read(copy)):
        if later > step:
            shutil.rmtree(copy / f"checkpoints/{later}")
    return copy


@pytest.fixture(scope="module")
def distilling(sudoku_run):
    """A student of one layer, from a teacher of two."""
    fields = {"init": sudoku_run, "model.layers": 1, "train.validate_every": 99}
    return SHORT | ROUNDS | fields | {"train.checkpoint_every": 1, "train.keep_checkpoints": 0}


@pytest.fixture(scope="module")
def distilled(distilling, tmp_path_factory):
    return train("sudoku:distill", tmp_path_factory.mktemp("runs") / "distill", distilling)


@pytest.mark.slow
class TestRounds:
    def test_each_leaves_a_row_and_a_checkpoint_that_knows_its_sampler(self, distilled):
        rows = json_lines(distilled / "rounds.jsonl")
        assert [(r["step"], r["round"], r["steps"]) for r in rows] == [
            (3, 1, 4),
            (6, 2, 2),
            (9, 3, 1),
        ]
        for row in rows:
            (answer,) = mdlm.load(distilled, step=row["step"]).generate("1234" + "." * 12)
            assert answer.passes == row["validation_passes"] == row["steps"]
            assert 0 <= row["validation_score"] <= 1

    def test_no_gradient_reaches_the_teacher_who_is_the_last_student(self, distilled, sudoku_run):
        for step in (4, 5, 6):
            assert_equal(weights(distilled, "frozen", step), weights(distilled, "ema", 3))
        assert_equal(weights(distilled, "frozen", 9), weights(distilled, "ema", 6))
        heads = (weights(distilled, "raw", step)["head"] for step in (4, 6))
        assert not np.array_equal(*heads)

    @pytest.mark.parametrize("step", [2, 3, 5])
    def test_they_resume_bit_for_bit(self, distilled, distilling, tmp_path, step):
        fewer = distilling | {"train.keep_checkpoints": 1}
        resumed = train("sudoku:distill", cut_back(distilled, tmp_path / "run", step), fewer)
        assert saved_steps(Run.read(resumed)) == [3, 6, 9]
        assert logged(resumed) == logged(distilled)
        assert json_lines(resumed / "rounds.jsonl") == json_lines(distilled / "rounds.jsonl")
        for kind in ("raw", "ema", "frozen"):
            assert_equal(weights(resumed, kind), weights(distilled, kind))

    def test_the_report_pairs_each_with_the_teacher(self, distilled, sudoku_run, tmp_path):
        flags = [f"--checkpoint={distilled}", "--task=sudoku", "--limit=16", "--rounds"]
        evaluate.main(["score", *flags, f"--against={sudoku_run}", f"--output={tmp_path}/r.json"])
        results = json.loads((tmp_path / "r.json").read_text())["samplers"]
        assert [r["passes"] for r in results] == [4, 2, 1] * 2
        assert [r["checkpoint"]["step"] for r in results] == [300] * 3 + [3, 6, 9]
        for teacher, student in zip(results[:3], results[3:], strict=True):
            assert student["reference"] == teacher["name"] and teacher["reference"] is None
            assert student["difference"] == pytest.approx(student["score"] - teacher["score"])


@pytest.mark.slow
def test_distillation_helps_in_few_steps(sudoku_run, tmp_path, capsys):
    fields = SHORT | {"init": sudoku_run, "data.blanks": 12, "data.grids": 5000}
    fields |= {"objective.rounds": "(4,2,2,2)", "train.steps": 200, "train.batch_size": 16}
    train("sudoku:distill", tmp_path / "run", fields | {"optimizer.name": "muon"})
    flags = [f"--checkpoint={tmp_path}/run", "--task=sudoku", "--blanks=12"]
    evaluate.main(["score", *flags, f"--against={sudoku_run}", f"--output={tmp_path}/r.json"])
    assert json.loads((tmp_path / "r.json").read_text())["samplers"][1]["difference"] > 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "recipe", "fields"),
    [
        ("text:block", "text:distill", {"model.width": 16}),
        ("text:encdec", "text:distill", {"sampler.name": "confidence"}),
        ("text", "text:trajectory", {"model.block_size": 8, "rollout.updates": 2}),
    ],
)
def test_other_teachers_and_students(kind, recipe, fields, book, tmp_path):
    teacher = tmp_path / "teacher"
    main([f"--config={kind}", f"--config.data.path={book}", *TINY, f"--workdir={teacher}"])
    short = SHORT | {"init": teacher, "train.steps": 4, "objective.rounds": "(12,6)"}
    run = train(recipe, tmp_path / "run", short | fields)
    assert all(line["loss"] > 0 for line in logged(run))
    shutil.rmtree(teacher)  # A run holds all that it needs of its teacher.
    train(recipe, run, short | fields | {"train.steps": 5})
    model = mdlm.load(run)
    cached, plain = (model.generate("the", max_tokens=60, cache=c)[0] for c in ("auto", "off"))
    assert cached.text == plain.text and cached.positions < plain.positions


REWARDS = """
calls = []

def ones(text, example):
    assert all(clue in (".", cell) for clue, cell in zip(example["prompt"], text, strict=True))
    return text.count("1") / 8

def raises(text, example):
    calls.append(text)
    return 1 / (len(calls) <= 2 * 4 * 6)

def nan(text, example):
    calls.append(text)
    return 0.0 if len(calls) <= 2 * 4 * 6 else float("nan")

def letter(text, example):
    return text.count(example["letter"]) / 40
"""


@pytest.fixture(scope="module")
def rewards(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "rewards.py"
    path.write_text(REWARDS)
    return path


@pytest.fixture(scope="module")
def practising(sudoku_run, rewards):
    fields = {"init": sudoku_run, "task.scorer": f"{rewards}:ones", "train.steps": 4}
    return SHORT | fields | {"train.checkpoint_every": 1, "train.keep_checkpoints": 0}


@pytest.fixture(scope="module")
def practised(practising, tmp_path_factory):
    return train("sudoku:grpo", tmp_path_factory.mktemp("runs") / "grpo", practising)


@pytest.mark.slow
class TestGrpo:
    def test_it_resumes_bit_for_bit(self, practised, practising, sudoku_run, tmp_path):
        resumed = train("sudoku:grpo", cut_back(practised, tmp_path / "run", 1), practising)
        assert logged(resumed) == logged(practised)
        assert all(0 < line["reward"] < 1 and "equal_groups" in line for line in logged(resumed))
        assert_equal(weights(resumed, "raw"), weights(practised, "raw"))
        assert_equal(weights(resumed, "frozen"), weights(sudoku_run, "ema"))

    @pytest.mark.parametrize(("name", "cause"), [("raises", "ZeroDivision"), ("nan", "gave nan")])
    def test_a_failing_reward_stops_the_run(
        self, practising, rewards, tmp_path, capsys, name, cause
    ):
        with pytest.raises(SystemExit, match="2"):
            train("sudoku:grpo", tmp_path, practising | {"task.scorer": f"{rewards}:{name}"})
        message = capsys.readouterr().err.splitlines()[-1]
        assert message.startswith("error: step 3, puzzle ") and cause in message
        assert mdlm.load(tmp_path).origin["step"] == 2

    def test_four_devices_and_micro_batches_change_nothing(self, practised, practising, tmp_path):
        fields = practising | {"mesh.fsdp": 2, "mesh.tensor": 2, "train.accumulation": 2}
        python(
            "train.py",
            "--config=sudoku:grpo",
            *overrides(fields),
            f"--workdir={tmp_path}",
            devices=4,
        )
        for line, expected in zip(logged(tmp_path), logged(practised), strict=True):
            assert line == pytest.approx(expected, rel=1e-3, abs=1e-5)

    def test_a_users_reward_on_prompts_with_their_own_fields_rises(
        self, text_run, rewards, tmp_path
    ):
        lines = [json.dumps({"prompt": f"the {i:03} ", "letter": "o"}) for i in range(40)]
        (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
        fields = {"init": text_run, "data.path": tmp_path / "prompts.jsonl", "train.steps": 30}
        fields |= {"task.scorer": f"{rewards}:letter", "optimizer.learning_rate": 0.01}
        fields["objective.kl_weight"] = 0.0  # It would outweigh rewards this small.
        fields |= {"rollout.steps": 2, "rollout.temperature": 1.5, "train.validate_every": 30}
        first, *_, last = logged(train("text:grpo", tmp_path / "run", SHORT | fields))
        assert last["reward"] > first["reward"] + 0.1 and last["validation_score"] > 0.1


@pytest.mark.parametrize(
    ("recipe", "fields", "message"),
    [
        ("distill", {"init": ""}, "set --config.init"),
        ("distill", {"objective.rounds": "(4,0)"}, "as in (16,8,4)"),
        ("distill", {"objective.rounds": "()"}, "as in (16,8,4)"),
        ("distill", {"objective.divergence": "both"}, "reverse, forward"),
        ("distill", {"sampler.name": "less"}, "ancestral or confidence"),
        ("distill", {"model.block_size": 4}, ":trajectory"),
        ("distill", {"data.blanks": 17}, "16 or fewer"),
        ("trajectory", {"rollout.sampler": "wino"}, "fill each mask once"),
        ("trajectory", {"rollout.sampler": "confidnce"}, "did you mean 'confidence'"),
        ("grpo", {"rollout.group": 1}, "2 or more"),
        ("grpo", {"rollout.temperature": 0}, "all alike"),
        ("grpo", {"task.scorer": ""}, "module:function"),
        ("grpo", {"task.scorer": "gone:reward"}, "No module named 'gone'"),
        ("grpo", {"task.scorer": "exact"}, "no `answer` field"),
        ("grpo", {"teacher": "x"}, ":distill"),
    ],
)
def test_bad_settings_are_refused(sudoku_run, tmp_path, refused, recipe, fields, message):
    flags = overrides(SHORT | {"init": sudoku_run} | fields)
    assert message in refused(main, f"--config=sudoku:{recipe}", *flags, f"--workdir={tmp_path}")
    assert not snapshot(tmp_path)


def test_a_teacher_with_another_tokenizer_is_refused(text_run, sudoku_run, tmp_path, refused):
    for fields, message in [
        ({"init": text_run, "teacher": sudoku_run}, "another tokenizer"),
        ({"teacher": text_run, "data.tokenizer": "chars"}, "another tokenizer"),
        ({"init": text_run, "data.tokenizer": "chars"}, "data.tokenizer is 'chars'"),
    ]:
        flags = "--config=text:distill", *overrides(fields), f"--workdir={tmp_path}"
        assert message in refused(main, *flags)


def test_only_a_distillation_has_rounds(sudoku_run, refused):
    flags = "score", f"--checkpoint={sudoku_run}", "--task=sudoku", "--rounds"
    assert "has no rounds" in refused(evaluate.main, *flags)
