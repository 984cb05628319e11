"""The benchmark's method and report. No test looks at a speed."""

import json

import jax
import matplotlib.image
import pytest

import mdlm
from mdlm.eval.bench import limits, run, timing
from mdlm.eval.bench.flags import BUILT_IN, OWN
from mdlm.eval.bench.setup import Setup
from mdlm.eval.cli import main

SHRUNK = {"model.width": 32, "model.layers": 2, "model.heads": 2, "model.mlp_width": 48}
SHRUNK |= {"data.length": 32, "train.batch_size": 2, "model.unroll": False}
SMALL = {"repeats": 1, "compiled": False, "batches": (2,), "block": 8, "steps": 3, "shrunk": SHRUNK}


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(timing, "LEAST_SECONDS", 0)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(limits, "BYTES", 2**16)
    monkeypatch.setattr(limits, "SIDE", 64)


def same(ours, theirs):
    return timing.same_rows(ours, theirs, 1.0)


def test_every_listed_case_exists():
    assert {*BUILT_IN, *OWN} == {*run.CASES}


def test_sides_take_turns_and_the_fastest_baseline_counts(monkeypatch):
    now, calls = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def side(name, *seconds):
        def call():
            now[0] += seconds[calls.count(name)]
            calls.append(name)
            return [1]

        return call

    peers = {"a": side("a", 50, 9, 9, 9), "b": side("b", 70, 5, 6, 8, 4), "broken": lambda: [2]}
    result = timing.race("x", side("us", 30, 2, 1, 4), peers, same, work=(10, "rows"), repeats=3)
    assert calls[4:] == ["us", "a", "b", "a", "b", "us", "b", "us", "a"]
    assert (result["baseline"], result["ratio"], result["ratio_range"]) == ("b", 3, [1, 8])
    ours = result["sides"]["mdlm"]
    assert (ours["warm_up_seconds"], ours["per_second"]) == (30, 5)
    assert "0% of the answers" in result["left_out"]["broken"]


def test_nothing_is_timed_if_the_sides_disagree():
    with pytest.raises(timing.Disagreement):
        timing.race("x", lambda: [1], {"peer": lambda: [2]}, same, work=(1, "rows"), repeats=1)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cases=trainig", "did you mean 'training'"),
        ("--cases=sampling", "needs a --checkpoint"),
        ("--input=prompts.txt", "give --input a --checkpoint"),
        ("--config.steps=4", "leave out --config.steps"),
    ],
)
def test_bad_input(refused, flag, message):
    assert message in refused(main, "bench", flag)


def test_prompts_are_read_by_their_own_column_names(tmp_path, monkeypatch):
    (path := tmp_path / "in.csv").write_text(f"id,grid\n1,{'.' * 81}\n")
    given = []
    monkeypatch.setattr(run, "run_cases", lambda _, x, __: given.append(x) or {"cases": {}})
    flags = f"--input={path}", "--columns=prompt=grid", "--cases=refill"
    main(["bench", "--checkpoint=tiny-sudoku", *flags])
    assert [record.prompt for record in given[0].records] == ["." * 81]


@pytest.mark.slow
def test_a_users_own_checkpoint_and_prompts(sudoku_run, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("12..34..........\n" * 33)
    files = [f"--input={tmp_path}/in.txt", f"--output={tmp_path}/r.json"]
    main(["bench", f"--checkpoint={sudoku_run}", *files, "--cases=refill", "--repeats=2"])
    (race,) = json.loads((tmp_path / "r.json").read_text())["cases"]["refill"]["races"]
    static = race["sides"]["static batches"]
    assert (race["work"], static["same_answers"], len(static["seconds"])) == (33, 1, 2)
    assert "static batches" in capsys.readouterr().out
    assert matplotlib.image.imread(tmp_path / "r.png").std() > 0


@pytest.mark.slow
def test_the_peers_write_our_tokens_and_have_our_losses(pretrained):
    cases = run.run_cases(["sampling_small", "training", "mfu"], Setup(**SMALL), None)["cases"]
    for name, own in [("ar", pretrained("llama")), ("equal_quality", "tiny-sudoku")]:
        setup = Setup(**SMALL, own=mdlm.load(own), puzzles=2)
        cases |= run.run_cases([name], setup, None)["cases"]
    assert not {name: case["failed"] for name, case in cases.items() if "failed" in case}
    peer = {
        name: x["races"][0]["sides"].get("torch eager") for name, x in cases.items() if "races" in x
    }
    assert peer["training"]["loss_error"] < 0.05
    assert all("same_answers" in peer[name] for name in ("sampling_small", "ar", "equal_quality"))


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it compares a CPU's precisions")
def test_bfloat16_is_compared_only_where_auto_chooses_it(text_run, monkeypatch):
    setup = Setup(**SMALL, own=mdlm.load(text_run))
    assert "skipped" in run.run_cases(["bfloat16"], setup, None)["cases"]["bfloat16"]
    monkeypatch.setenv("MDLM_DTYPE", "bfloat16")
    races = run.run_cases(["bfloat16"], setup, None)["cases"]["bfloat16"]["races"]
    assert [race["baseline"] for race in races] == ["float32"] * 2
