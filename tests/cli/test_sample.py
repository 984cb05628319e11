"""The real sampling command, and the Python interface."""

import dataclasses
import json

import pytest
from commands import TEXT, json_lines, python
from toys import Fixed

import mdlm
from mdlm.cli.sample import main
from mdlm.sampling.rules.less import Less
from mdlm.tasks import sudoku
from mdlm.tasks.sudoku import valid_sudoku

GREEDY = {"sampler": "confidence", "temperature": 0}


@pytest.fixture(scope="module")
def model(text_run):
    return mdlm.load(text_run)


def texts(generations):
    return [generation.text for generation in generations]


def reciting(model, ids):
    """The model, with a toy in it that writes `ids` from position 0."""
    return dataclasses.replace(model, denoiser=Fixed.writing(list(ids), size=257))


def test_the_script_prints_the_continuation_alone(text_run):
    flags = ["--prompt=the quick brown fox j", "--max_tokens=4", "--config.temperature=0"]
    assert python("sample.py", f"--checkpoint={text_run}", *flags) == "umps\n"


def test_the_text_is_exactly_the_continuation(model):
    prompts = [TEXT[:n] for n in range(1, 10)]
    toy = reciting(model, TEXT.encode())
    results = toy.generate(prompts, **GREEDY, max_tokens=7, block_size=4)
    assert texts(results) == [TEXT[n : n + 7] for n in range(1, 10)]
    assert [(r.finish, r.passes, r.tokens) for r in results] == [("length", 7, 7)] * 9
    assert [r.positions for r in results] == [7 * (n + 7) for n in range(1, 10)]


def test_nothing_follows_a_stop(model):
    toy = reciting(model, [*b"one, two", 256, *b"three" * 9])
    stops = [(), ", t", ["zz", ord("w")], "on"]
    results = [toy.generate("o", **GREEDY, stop=stop)[0] for stop in stops]
    assert texts(results) == ["ne, two", "ne", "ne, t", "ne, two"]
    assert [(r.finish, r.tokens) for r in results] == [("stop", n) for n in (8, 5, 6, 8)]


def test_infill(model):
    gaps = "<mask>he quick <mask:5> fox jumps over the lazy d<mask:2>"
    (result,) = model.generate(gaps, **GREEDY, infill=True)
    assert (result.text, result.finish, result.passes) == (TEXT[:43], "filled", 8)
    (result,) = reciting(model, [256] * 48).generate("a<mask:3>b", **GREEDY, infill=True)
    assert (len(result.text), result.finish) == (5, "filled")


def test_revision_mends_a_typo_without_training_for_it(model):
    (result,) = model.generate(TEXT[:44].replace("fox", "fqx"), "revise", revise=True)
    assert (result.text, result.finish) == (TEXT[:44], "filled")


def test_an_answer_belongs_to_the_prompt_and_the_seed(model):
    options = {"max_tokens": 12, "temperature": 3.0}
    (alone,) = model.generate("the ", **options)
    among = model.generate([TEXT[:35], "", "the ", "the "], **options, batch_size=3)
    assert among[2] == alone
    assert alone.text not in texts([among[3], *model.generate("the ", **options, seed=1)])


def test_prompts_in_one_bucket_seeds_and_thresholds_share_a_program(model, compiles):
    model.generate(["the", "quick"], "less", max_tokens=5)
    compiles.clear()
    model.generate(["", TEXT[:30]], Less(threshold=0.3), max_tokens=17, seed=5, temperature=0)
    assert not compiles


def test_step_and_weights_choose_other_models(text_run):
    choices = [{}, {"step": 100}, {"weights": "raw"}]
    assert len({float(mdlm.load(text_run, **c).denoiser.head[0, 0]) for c in choices}) == 3


def test_output_has_a_line_for_each_input_with_its_fields(sudoku_run, tmp_path):
    puzzles = [*sudoku.random_puzzles(4, 16, 5, "test", 0), "1234341221434321"]
    puzzles[0] = puzzles[0].replace(".", "0")
    rows = [{"prompt": puzzle, "id": i, "text": "mine"} for i, puzzle in enumerate(puzzles)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/new/out.jsonl"]
    main([f"--checkpoint={sudoku_run}", "--config=confidence", "--batch_size=2", *files])
    lines = json_lines(tmp_path / "new/out.jsonl")
    assert [{"prompt": x["prompt"], "id": x["id"], "text": x["input_text"]} for x in lines] == rows
    assert [line["passes"] for line in lines] == [5, 5, 5, 5, 0]
    assert all(sudoku.solves(x["text"], x["prompt"].replace("0", ".")) for x in lines)


def test_num_samples_needs_no_prompt(sudoku_run, capsys):
    main([f"--checkpoint={sudoku_run}", "--num_samples=3", "--config=ancestral"])
    grids = capsys.readouterr().out.split()
    assert len(set(grids)) == 3 and {len(grid) for grid in grids} == {16}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--checkpoint=gone"], "gone does not exist"),
        (["--step=7"], "choose from [100, 200]"),
        (["--config=les"], "did you mean 'less'"),
        (["--config=les:frontier"], "did you mean 'less'"),
        (["--config=less:front"], "did you mean 'frontier'"),
        (["--config.temprature=1"], "did you mean 'temperature'"),
        (["--config.temperature=-1"], "0 or more"),
        (["--config.temperature"], "has no value"),
        (["--prompt=" + "x" * 48], "too long"),
        (["--prompt=abc", "--max_tokens=46"], "lower max_tokens to 45"),
        (["--prompt=a", "--infill=b"], "not allowed with"),
        (["--infill=abc"], "no gap"),
        (["--infill=<mask:0>"], "<mask:0> is no gap"),
        (["--infill=<mask:99>"], "too long"),
        (["--input=gone.txt"], "cannot read gone.txt"),
        (["--input=in.txt", "--output=in.txt"], "is an input"),
        (["--output=mine.py"], "or a program"),
        (["--output=/"], "cannot write"),
        (["--output=."], "cannot write"),
        (["--stop="], "empty"),
        (["--config=reflect"], "training-free rule `revise`"),
        (["--config=less+asrd+klass"], "less and klass each decide what to commit"),
        (["--config=remdm+less"], "remdm and less each decide what to commit"),
        (["--config=asrd+wino"], "shadow slots"),
        (["--config=asrd+asrd"], "stands twice"),
        (["--config=less+"], "unknown sampler ''"),
        (["--config=auto"], "eval calibrate"),
        (["--config=asrd", "--revise", "--prompt=a"], "cannot repair a draft"),
        (["--config=revise", "--revise"], "the draft is empty"),
        (["--trace=out.txt"], "end it in .html"),
        (["--batch_size=0"], "1 or more"),
    ],
)
def test_bad_input(text_run, refused, compiles, flags, message):
    assert message in refused(main, f"--checkpoint={text_run}", *flags)
    assert not {"jit(complete)", "jit(begin)"} & {*compiles}


def test_the_output_cannot_be_part_of_the_run_or_its_data(text_run, book, refused):
    for path in (text_run / "run.json", text_run / "checkpoints/200/x", book):
        assert "is an input" in refused(main, f"--checkpoint={text_run}", f"--output={path}")


def test_a_users_rule_that_fails_is_named(model):
    class Hasty(Less):
        def propose(self, state, row, prediction):
            return prediction if self.threshold > 0.5 else None

    with pytest.raises(mdlm.InputError, match="the rule Hasty failed with TracerBool"):
        model.generate("a", Hasty())


def test_a_malformed_puzzle_names_its_line_and_spares_the_output(sudoku_run, tmp_path, refused):
    (tmp_path / "in.txt").write_text("." * 16 + "\n\n123\n")
    (tmp_path / "out").write_text("earlier")
    files = f"--input={tmp_path}/in.txt", f"--output={tmp_path}/out"
    assert "in.txt, line 3: the puzzle has 3" in refused(main, f"--checkpoint={sudoku_run}", *files)
    assert (tmp_path / "out").read_text() == "earlier"


def test_the_bundled_model_solves_a_puzzle(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (grid,) = sudoku.random_grids(1, 81, "test", 0)
    puzzle = sudoku.puzzle_text(grid, sudoku.random_blanks(1, 81, 40, 0)[0])
    main(["--checkpoint=tiny-sudoku", "--config=auto", f"--prompt={puzzle}"])
    assert valid_sudoku(capsys.readouterr().out.strip(), {"prompt": puzzle}) == 1
