"""GSM8K, HumanEval and MMLU: their scorers on the real files, and the command on small ones."""

import gzip
import itertools
import json
import math
import shutil

import numpy as np
import pytest
from models import around
from pretrained import their_logits, their_model
from toys import Fixed

import mdlm
from mdlm.data.files import Reading, Record
from mdlm.eval import cli, tasks
from mdlm.eval.benchmarks import Choices, gsm8k, humaneval, mmlu, prompts
from mdlm.eval.choices import choose
from mdlm.eval.intervals import pass_at
from mdlm.inference.judge import Judge

ADD = {"code": 'def add(a, b):\n    """Adds."""\n', "entry_point": "add"}
ADD["test"] = "def check(f):\n    assert f(1, 2) == 3\n"


def score(tmp_path, *flags):
    cli.main(["score", *map(str, flags), f"--output={tmp_path}/report.json"])
    return json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("so 5 * 200 = 1,000.", "1000", True),
        ("3 - 6\n#### -3\nand 7 more", "-3", True),
        ("It is 10-3", "3", True),
        ("$18.00", "18", True),
        ("\\boxed{1{,}250} in 2 days", "1,250", True),
        ("She loses -$5", "-5", True),
        ("1,2,3", "3", True),
        ("#### Step 1: eggs\n9 * 2 = 18", "18", True),
        ("0.5", "5", False),
        ("-3", "3", False),
        ("no idea", "3", None),
    ],
)
def test_numbers(text, answer, right):
    assert gsm8k.correct(text, {"answer": f"1 + 1\n#### {answer}"}) is right


@pytest.mark.parametrize(
    ("text", "right"),
    [
        (" B", True),
        ("B. Paris", True),
        ("A dog? The answer is (B)", True),
        (" C\nB", False),
        ("Because", None),
    ],
)
def test_letters(text, right):
    assert mmlu.correct(text, {"answer": "B"}) is right


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("    return a + b\n", True),
        ("Here:\n```python\ndef add(a, b):\n    return b + a\n```\nDone.", True),
        ("", False),
        ("    return a - b", False),
        ("    return (", None),
        ("    raise SystemExit(0)", False),
        ("    import os; os._exit(0)", False),
        ("    while True: pass", False),
        ("    return len(bytes(2**32)) * 0 + 3", False),
        ("    return input()", False),
    ],
)
def test_code_runs_within_limits(monkeypatch, text, right):
    monkeypatch.setattr(humaneval, "SECONDS", 1 if "while" in text else 10)
    assert humaneval.passes(text, ADD) is right


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("    return plus(a, b)\n\ndef plus(a, b):\n\treturn a + b\n", True),
        ("    return a + b\n\nassert add(1, 1) == 3\nThat is all (", True),
        ("Here:\n```python\ndef add(a, b):\n    return b + a\n```\nDone.", True),
        ("    return a + b\ndef add(a, b):\n    return a - b", False),
        ("    print(a + b)", None),
    ],
)
def test_dreams_protocol_cleans_up_the_whole_answer(text, right):
    benchmark, _ = prompts.find("humaneval:dream")
    assert benchmark.scorer(text, ADD) is right and not benchmark.stop


def test_pass_at_k_is_the_share_of_draws_that_hold_a_right_sample():
    samples = np.array([[1, 0, 0, 1, 0], [0] * 5, [1] * 5], float)
    for k in (1, 2, 5):
        draws = [any(draw) for row in samples for draw in itertools.combinations(row, k)]
        assert pass_at(samples, k) == pytest.approx(np.mean(draws))


def test_every_reference_answer_of_gsm8k_is_right(public_data):
    examples = prompts.read_examples(
        gsm8k.BENCHMARK, str(public_data / "gsm8k/test.jsonl"), Reading()
    )
    assert len(examples) == 1319
    for _, fields in examples:
        number = int(fields["answer"].split("####")[1].replace(",", ""))
        assert gsm8k.correct(fields["answer"], fields) and gsm8k.correct(f"It is {number}.", fields)
        assert gsm8k.correct(f"#### {number + 1}", fields) is False


@pytest.mark.slow
def test_every_reference_solution_of_humaneval_passes(public_data):
    path = public_data / "humaneval/HumanEval.jsonl.gz"
    examples = prompts.read_examples(humaneval.BENCHMARK, str(path), Reading())
    solutions = [
        json.loads(line)["canonical_solution"]
        for line in gzip.decompress(path.read_bytes()).splitlines()
    ]
    assert len(examples) == 164
    for (_, fields), solution in zip(examples, solutions, strict=True):
        assert humaneval.passes(solution, fields)
        assert humaneval.passes("    pass\n", fields) is False


def test_every_mmlu_file_loads_whole(public_data, tmp_path):
    folder = shutil.copytree(public_data / "mmlu", tmp_path / "mmlu", copy_function=shutil.copyfile)
    with pytest.raises(mdlm.InputError, match=r"moral_scenarios.csv is not UTF-8.*--encoding"):
        prompts.read_examples(mmlu.BENCHMARK, str(folder), Reading())
    odd = folder / "mmlu_moral_scenarios.csv"
    assert len(prompts.read_examples(mmlu.BENCHMARK, str(odd), Reading("mac_roman"))) == 100
    odd.write_text(odd.read_text("mac_roman"), "utf-8")
    examples = prompts.read_examples(mmlu.BENCHMARK, str(folder), Reading())
    assert len(examples) == 5700 and len({fields["subject"] for _, fields in examples}) == 57
    assert len({fields["subject"] for _, fields in prompts.limited(examples, 57)}) == 57
    assert all(mmlu.correct(fields["solution"], fields) for _, fields in examples)


@pytest.fixture
def sums(tmp_path):
    lines = (json.dumps({"question": f"{i}+1?", "answer": f"#### {i + 1}"}) for i in range(5))
    (tmp_path / "sums.jsonl").write_text("\n".join(lines))
    return tmp_path / "sums.jsonl"


@pytest.mark.slow
def test_shots_and_a_template_and_every_generation_is_saved(pretrained, sums, tmp_path):
    flags = (
        f"--checkpoint={pretrained('gpt2')}",
        "--task=gsm8k:dream",
        f"--data={sums}",
        "--limit=3",
    )
    report = score(tmp_path, *flags, "--shots=2", "--max_tokens=2", "--template=Q {question}\\nA")
    (result,) = report["samplers"]
    assert result["outputs"][1]["prompt"] == "Q 0+1?\nA #### 1\n\nQ 2+1?\nA #### 3\n\nQ 1+1?\nA"
    digitless = [not any(map(str.isdecimal, output["text"])) for output in result["outputs"]]
    assert result["unparsed"] == sum(digitless) > 0 and report["stop"] == ["Question:"]


def test_an_interrupted_evaluation_goes_on_where_it_was(text_run, sums, tmp_path, monkeypatch):
    flags = [
        f"--checkpoint={text_run}",
        "--task=gsm8k",
        f"--data={sums}",
        "--shots=0",
        "--max_tokens=4",
    ]
    flags += ["--batch_size=2", "--num_samples=2", "--config.temperature=1"]
    whole, scored, limit = score(tmp_path, *flags)["samplers"][0], [], 5

    def counting(self, record, text, original=tasks.Task.score):
        scored.append(text)
        if len(scored) == limit:
            raise KeyboardInterrupt
        return original(self, record, text)

    monkeypatch.setattr(tasks.Task, "score", counting)
    with pytest.raises(SystemExit, match="130"):
        score(tmp_path, *flags)
    with (tmp_path / "report.json.partial").open("a") as file:
        file.write('["half a li')
    resumed = score(tmp_path, *flags)["samplers"][0]
    assert resumed["outputs"] == whole["outputs"] and len(scored) == 5 + 6
    assert [*resumed["pass_at"]] == ["1", "2"] and not (tmp_path / "report.json.partial").exists()


def test_mmlu_by_likelihood_takes_the_choice_that_transformers_finds_likeliest(
    pretrained, tmp_path
):
    rows = [f"{word}?;['a', 'b', 'c', 'd'];{i}" for i, word in enumerate(["fox", "dog", "lazy"])]
    (tmp_path / "mmlu_x.csv").write_text("\n".join(["question;choices;answer", *rows]))
    folder, flags = (
        pretrained("qwen2"),
        ["--task=mmlu:llada", f"--data={tmp_path}/*.csv", "--shots=0"],
    )
    (result,) = score(tmp_path, f"--checkpoint={folder}", *flags)["samplers"]
    theirs, encode = their_model(folder, "qwen2"), mdlm.load(folder).tokenizer.encode_prompt
    for output in result["outputs"]:
        scores = {}
        for choice in mmlu.ANSWERS:
            ids = encode(output["prompt"] + choice)
            scores[choice] = -nats(theirs, ids, len(encode(output["prompt"])))
        assert output["text"] == max(scores, key=scores.get)


def test_a_question_is_one_row_which_dreams_protocol_cuts_and_ends_with_eos(pretrained):
    model, theirs = (
        mdlm.load(pretrained("modernbert")),
        their_model(pretrained("modernbert"), "modernbert"),
    )
    texts, encode = tuple("ABCD"), model.tokenizer.encode_prompt
    records = [Record(text, {}, "") for text in ("a lazy fox", "the quick brown fox " * 5)]
    batches = choose(model, records, Choices(texts, eos=True, max_length=16), chat=False, seed=0)
    for record, batch in zip(records, batches, strict=True):
        row, (result,) = [*encode(record.prompt), 3, 0][-16:], batch.generations
        logits = their_logits(theirs, [row])[-2]
        assert result.text == max(texts, key=lambda text: logits[encode(text)[0]])
        assert (result.passes, result.positions) == (1, len(row))


def nats(model, ids, given):
    from scipy.special import log_softmax

    log_probs = log_softmax(their_logits(model, [ids]), axis=1)
    return -sum(log_probs[i - 1, ids[i]] for i in range(given, len(ids)))


def test_generative_perplexity_under_an_imported_judge_stands_beside_entropy(
    pretrained, text_run, tmp_path
):
    folder, flags = pretrained("gpt2"), ["--task=empty", "--limit=2", "--max_tokens=24"]
    (result,) = score(tmp_path, f"--checkpoint={text_run}", f"--judge={folder}", *flags)["samplers"]
    encode, theirs = mdlm.load(folder).tokenizer.encode, their_model(folder, "gpt2")
    texts = [encode(output["text"]) for output in result["outputs"]]
    expected = math.exp(sum(nats(theirs, [0, *ids], 1) for ids in texts) / sum(map(len, texts)))
    assert result["perplexity"] == pytest.approx(expected, rel=1e-3)
    assert 0 < result["token_entropy"] <= math.log(24) and result["entropy"] > 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task=humaneval"], "add --run_code"),
        (["--task=gsm8k:lada"], "did you mean 'llada'"),
        (["--task=gsm8k"], "or name a local copy"),
        (["--task=gsm8k", "--data={}"], "only 4 examples can be its shots"),
        (
            ["--task=gsm8k", "--data={}", "--shots=0", "--template={{answer}}"],
            "cannot fill --template",
        ),
        (["--task=gsm8k", "--data={}", "--shots=0", "--output={}"], "is an input"),
        (["--task=mmlu", "--data={}"], "line 1: not an example of this benchmark"),
        (["--task=text", "--shots=2"], "--shots is for gsm8k"),
    ],
)
def test_bad_benchmark_flags(text_run, sums, refused, flags, message):
    flags = [flag.format(sums) for flag in flags]
    assert message in refused(cli.main, "score", f"--checkpoint={text_run}", *flags)


def test_an_empty_sample_is_judged_as_eos():
    judge = Judge(around(Fixed.of([[0.5, 0.25, 0.25]] * 2), "ab"))
    assert judge("", {"prompt": "a"}) == pytest.approx(-2, abs=1e-5)
    assert judge.summary(["", "a"], [-2, -1])["perplexity"] == pytest.approx(2**1.5)
