"""The kinds of model through the real commands: prompts with answers, streaming and refusals."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from commands import ROOT, TINY, json_lines, overrides
from toys import Fixed

import mdlm
from mdlm.checkpoints.run_folder import Run
from mdlm.cli import sample, train
from mdlm.core.config import complete, recipe_fields
from mdlm.data.corpus import Corpus
from mdlm.data.files import Record
from mdlm.data.tokenizers import ByteTokenizer
from mdlm.eval import cli
from mdlm.inference.generation import make_decoder, make_sampler
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.samplers import resolve_sampler
from mdlm.inference.templates import make_templates
from mdlm.model.params import abstract_model
from mdlm.sampling import decode, rules
from mdlm.tasks import arithmetic
from mdlm.training.inherit import starting_params
from mdlm.training.recipe import load_recipe

PAIRS = {"cat?": "mew", "a dog?": "woof, woof é", "and the cow?": "moo", "fish?": ""}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    lines = [json.dumps({"prompt": p, "response": r}) for p, r in PAIRS.items()]
    path.write_text("\n".join(lines * 10))
    return path


def trained(recipe, pairs, folder, **fields):
    fields = {"data.path": pairs, "data.length": 64, "train.steps": 300} | fields
    train.main([f"--config={recipe}", f"--workdir={folder}", *TINY, *overrides(fields)])
    return folder


@pytest.fixture(scope="module")
def hybrid_run(pairs, tmp_path_factory):
    fields = {"model.block_size": 4, "train.validate_every": 300, "sampler.name": "ar"}
    return trained("text:hybrid", pairs, tmp_path_factory.mktemp("hybrid"), **fields)


def answers(model, *sampler, **settings):
    generations = model.generate(list(PAIRS), *sampler, temperature=0, **settings)
    assert {generation.finish for generation in generations} == {"stop"}
    return {generation.prompt: generation.text for generation in generations}


@pytest.mark.slow
def test_a_hybrid_model_answers_by_drafts_and_reports_both_likelihoods(hybrid_run, tmp_path):
    report, common = tmp_path / "report.json", [f"--checkpoint={hybrid_run}"]
    common.append(f"--output={report}")
    flags = ["--task=text", "--samplers=ar,speculative", "--config.temperature=0"]
    cli.main(["score", *common, *flags])
    assert [row["score"] for row in json.loads(report.read_text())["samplers"]] == [1, 1]

    cli.main(["likelihood", *common, "--draws=2"])
    figures = json.loads(report.read_text())
    assert (figures["exact"], figures["next_token"]["exact"]) == (False, True)
    assert (figures["bytes"], figures["tokens"]) == (19, 19 + 4)  # Responses, and one EOS each.
    assert figures["next_token"]["bits_per_token"] < 0.1
    last = json_lines(hybrid_run / "metrics.jsonl")[-1]
    assert last["validation_bits_per_answer_token"] != last["validation_bits_per_token"]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["", "encdec", "uniform", "gemma", "ar"])
def test_every_kind_learns_three_token_answers_in_64_slots(variant, tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("prompt,response\n" + "cat?,mew\nand the dog?,yap\n" * 10)
    model = mdlm.load(trained(f"text:{variant}", path, tmp_path / "run", **{"train.steps": 400}))
    sampler = None if variant in ("uniform", "gemma", "ar") else "confidence"
    generations = model.generate(["cat?", "and the dog?"] * 8, sampler, temperature=0)
    pairs = zip(generations, "my" * 8, strict=True)
    wrong = [g.text for g, first in pairs if (g.text[:1], g.finish) != (first, "stop")]
    # Uniform noise is drawn at any temperature, so a row may be a token off.
    assert len(wrong) <= 2 * (variant == "uniform"), wrong
    assert np.mean([abs(g.tokens - 4) for g in generations]) <= 0.5 * (variant == "uniform")
    if variant not in ("", "uniform"):  # Those learn the length long before they tell slots apart.
        assert [g.text for g in generations] == ["mew", "yap"] * 8


@pytest.mark.slow
def test_reflective_post_training_keeps_the_kind(hybrid_run, tmp_path):
    flags = [
        f"--config.init={hybrid_run}",
        "--config.train.steps=300",
        "--config.train.validate_every=0",
    ]
    train.main(["--config=text:reflect", f"--workdir={tmp_path}", *flags])
    model = mdlm.load(tmp_path)
    assert {"blocks", "next_token", "reflect", "history"} <= model.denoiser.abilities
    assert answers(model, "less+asrd+reflect") == PAIRS


@pytest.mark.slow
def test_another_kind_starts_from_the_weights_that_it_shares(hybrid_run, tmp_path, capsys):
    config = load_recipe(
        "text:gemma", {"init": str(hybrid_run), "objective.next_token": "false"}, tmp_path
    )
    params = starting_params(Run(tmp_path, config, ByteTokenizer(), ""), mdlm.load(hybrid_run))
    notes = capsys.readouterr().err
    assert "first" not in params and "conditioning start at random" in notes
    assert {"embedding", "layers.query.kernel"} < params.keys()


def test_a_recipes_steps_do_not_bar_the_samplers_without_steps():
    recipe = {"name": "less", "steps": 8}
    assert [resolve_sampler(name, recipe, {}).steps for name in ("less", "ar")] == [8, 0]


@pytest.mark.slow
def test_the_command_streams_blocks_past_the_training_length(hybrid_run, monkeypatch):
    pieces = []
    monkeypatch.setattr("sys.stdout.write", pieces.append)
    flags = ["--prompt=a dog?", "--config=confidence", "--config.temperature=0"]
    sample.main([f"--checkpoint={hybrid_run}", "--max_tokens=640", *flags])
    assert list(filter(None, pieces)) == ["wo", "of, ", "woof", " é", "\n"]


@pytest.mark.slow
def test_a_stream_holds_back_half_a_character_and_half_a_stop_string(text_run):
    toy = Fixed.writing(list("aé€b<en<end>x".encode()), size=257)
    model = dataclasses.replace(mdlm.load(text_run), denoiser=toy)
    settings = {"max_tokens": 16, "block_size": 2, "temperature": 0}
    pieces = list(model.stream("", "confidence", **settings))
    assert "".join(pieces).startswith("aé€b<en<end>x") and len(pieces[0]) <= 3
    pieces = list(model.stream("", "confidence", stop="<end>", **settings))
    assert "".join(pieces) == "aé€b<en" and len(pieces) > 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=uniform"], "this one was trained to fill masks; use `confidence`"),
        (["--config=ar+asrd"], "ar has a loop of its own"),
        (["--config=uniform+asrd"], "remove other noise"),
        (["--config=speculative", "--config.steps=4"], "cannot take steps=4"),
        (["--config=less", "--config.cache=dual"], "has an exact one"),
        (["--config=ar", "--infill=a<mask>b"], "sees nothing after a gap"),
        (["--max_tokens=9999999"], "lower max_tokens to 1048576"),
    ],
)
def test_bad_samplers(hybrid_run, refused, flags, message):
    assert message in refused(sample.main, f"--checkpoint={hybrid_run}", *flags)


@pytest.mark.parametrize(
    ("recipe", "fields", "message"),
    [
        ("text:block", {"model.block_size": 7}, "a divisor of data.length=256"),
        ("text", {"model.decoder_layers": 1}, "a decoder needs blocks"),
        ("text:encdec", {"model.decoder_layers": 5}, "at most model.layers=4"),
        ("text:block", {"model.separate_decoder": True}, "1 or more, for a separate decoder"),
        ("text:block", {"model.self_conditioning": True}, "use :gemma"),
        ("text:ar", {"sampler.name": "less"}, "sampler.name does not fit the model"),
        ("text", {"data.length": 16}, "line 2: the prompt, the response and EOS take 20 tokens"),
        ("sudoku", {"sampler.name": "ar", "data.path": ""}, "sees the clues after a blank"),
        ("text", {"data.prompt_length": 2}, "each row has its"),
    ],
)
def test_bad_recipes(pairs, tmp_path, refused, recipe, fields, message):
    flags = overrides({"data.path": pairs} | fields)
    assert message in refused(train.main, f"--config={recipe}", f"--workdir={tmp_path}/r", *flags)
    assert not (tmp_path / "r").exists()


def test_pairs_are_filled_with_eos_to_the_end_of_their_block(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("Prompt,Response\nab,c\na,bcd\n")

    def corpus(block_size):
        config = complete({"data.length": 12, "model.block_size": block_size})
        return Corpus.open(str(path), config, ByteTokenizer())

    for block_size, ends in [(0, [12, 12]), (4, [4, 8]), (1, [4, 5])]:
        batch = corpus(block_size).batch(np.arange(2))
        assert batch.present.sum(axis=1).tolist() == ends
        assert (batch.present & ~batch.targets).sum(axis=1).tolist() == [2, 1]
        assert batch.tokens[batch.answers(256)].tolist() == [99, 256, 98, 99, 100, 256]
    path.write_text("prompt,remark\nab,c\n")
    with pytest.raises(mdlm.InputError, match="line 2: no `response`"):
        corpus(0)


def test_the_working_is_right_and_the_splits_are_apart():
    train_set, test_set = (
        dict(arithmetic.random_problems(3000, 9, s, 0)) for s in ("train", "test")
    )
    assert not train_set.keys() & test_set.keys()
    assert {len(response) for response in test_set.values()} == {23, 31, 39, 47}
    for prompt, response in test_set.items():
        totals = np.cumsum(list(map(int, re.findall(r"[+-]?\d+", prompt))))
        steps = zip(totals, np.diff(totals), totals[1:], strict=False)
        assert response == ",".join(f"{a}{b:+}={c}" for a, b, c in steps)
        assert len(prompt + response) < arithmetic.LENGTH


def documented_pairs():
    section = (ROOT / "docs/models.md").read_text().split("## Which sampler")[1].split("\n## ")[0]
    head, _, *rows = (line.split("|")[1:-1] for line in re.findall(r"^\|.*", section, re.M))
    return {
        (kind.strip(" `"), name): cell.strip()
        for names, *cells in rows
        for name in re.findall(r"`(\w+)`", names)
        for kind, cell in zip(head[1:], cells, strict=True)
    }


def shaped(kind, post_trained=""):
    """The recipe's model, without weights."""
    fields = recipe_fields("text" if kind == "full" else f"text:{kind}") | {"model.unroll": False}
    fields |= {"objective.name": "edit"} if post_trained == "edit" else {}
    if post_trained == "reflect":
        fields |= {"objective.name": "reflective", "model.history": True}
    run = Run(Path(), complete(fields), ByteTokenizer(), "")
    return LanguageModel(abstract_model(run.model_config), run.tokenizer, run.config)


def test_the_table_in_the_docs_says_which_pairs_are_refused():
    table = documented_pairs()
    assert {name for _, name in table} == set(rules.names())
    for (kind, name), cell in table.items():
        if cell != "no":
            assert make_sampler(shaped(kind, name if cell == "post-trained" else ""), name, {})
        if cell != "yes":
            with pytest.raises(
                mdlm.InputError, match=f"^{name} needs a model that .*; (use|train)"
            ):
                make_sampler(shaped(kind), name, {})


@pytest.mark.slow
def test_every_other_pair_of_that_table_is_one_program():
    for (kind, name), cell in documented_pairs().items():
        if cell != "no":
            model = shaped(kind, name if cell == "post-trained" else "")
            decoder = make_decoder(model, make_sampler(model, name, {}), (), 0)
            templates = make_templates(model.description, [Record("ab", {}, "")], max_tokens=20)
            (job,) = decoder.jobs(templates, 1)
            program = decode.trace(*job)
            assert jax.tree.leaves(program.out_info)[0].shape in [(1, 32), (1, 128)]
            assert "callback" not in str(program.jaxpr)
