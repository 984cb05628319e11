"""Every integer setting works at its smallest legal value, which is read from the code."""

import dataclasses
import math

import pytest
from commands import json_lines
from models import run_of, tiny

import mdlm
from mdlm.cli import common, sample
from mdlm.core.config import flatten
from mdlm.eval import cli as evaluation
from mdlm.eval.flags import make_parser
from mdlm.inference.samplers import resolve_sampler
from mdlm.sampling import rules
from mdlm.training.checks import check_config
from mdlm.training.recipe import load_recipe


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def smallest(recipe, fields, floor, sections=("",)):
    """Lowers each integer field in turn to the least value from `floor` that the checks allow."""

    def legal(fields):
        try:
            check_config(load_recipe(recipe, fields, None))
        except mdlm.InputError:
            return False
        return True

    defaults = flatten(load_recipe(recipe, fields, None))
    names = [k for k, v in defaults.items() if type(v) is int and k.startswith(sections)]
    for name in sorted(names, reverse=True) * 2:  # One field may hold another up at first.
        if fields.get(name) != floor:
            lowered = (fields | {name: value} for value in range(floor, 3))
            fields = next(filter(legal, lowered), fields)
    return fields


# 0 turns many settings off, so 1 is their smallest value that does anything.
@pytest.mark.parametrize(
    ("recipe", "floor"),
    [
        ("text", 0),
        ("text", 1),
        *(slow(recipe, 1) for recipe in ("text:gemma", "sudoku:4x4", "arithmetic")),
        *(slow(f"text:{variant}", 1) for variant in ("distill", "trajectory", "grpo", "lora")),
    ],
)
def test_training_with_every_integer_at_its_smallest(book, tmp_path, request, recipe, floor):
    fields, sections = {"data.path": book} if "text" in recipe else {}, ("",)
    if recipe.endswith(("distill", "trajectory", "grpo", "lora")):
        parent = request.getfixturevalue("text_run")
        fields |= {"init": parent} | ({"task.judge": parent} if "grpo" in recipe else {})
        sections = "train.", "objective.", "rollout.", *["model.lora_rank"] * ("lora" in recipe)
    fields = smallest(recipe, fields, floor, sections)
    assert fields["train.batch_size"] == fields["train.steps"] == 1
    assert mdlm.train(recipe, tmp_path, fields).origin["step"] == 1
    assert math.isfinite(json_lines(tmp_path / "metrics.jsonl")[0]["loss"])


@pytest.mark.parametrize("name", [x if x == "less" else slow(x) for x in rules.names()])
def test_a_sampler_with_every_integer_at_its_smallest(name):
    sampler = resolve_sampler(name, {}, {})
    fields = [x for part in (sampler, *sampler.rules) for x in dataclasses.fields(part)]
    names = sampler.settings().keys() - {*sampler.committer.unused}
    lowest = {
        x.name: x.metadata["low"] for x in fields if type(x.default) is int and x.name in names
    }
    kinds = {"ar": "ar", "speculative": "hybrid", "uniform": "uniform"}
    kinds |= {"lookup": "ar", "wedlm": "wedlm"}
    kind = name if name in ("edit", "gemma", "reflect") else kinds.get(name, "full")
    model = mdlm.LanguageModel(tiny(kind), run_of(kind).tokenizer, run_of(kind).config)
    (result,) = model.generate("ab", name, max_tokens=1, **lowest)
    assert len(result.text) <= 1 <= result.passes


def counts(parser, *excluded):
    """Returns each flag that counts something as `--flag=1`, except those of jobs and dry runs."""
    excluded = "num_processes", "devices", *excluded
    names = [x.dest for x in parser._actions if x.type is common.count and x.dest not in excluded]
    return [f"--{name}=1" for name in names]


def test_the_commands_with_every_count_at_one(text_run, tmp_path):
    output = f"--output={tmp_path}/out"
    sample.main([f"--checkpoint={text_run}", output, *counts(sample._parser(), "max_gap")])
    assert [line["tokens"] for line in json_lines(tmp_path / "out")] == [1]
    score = make_parser("")._subparsers._group_actions[0].choices["score"]
    flags = "--checkpoint=tiny-sudoku", "--task=sudoku", "--min_score=1"
    evaluation.main(["score", *flags, *counts(score, "max_tokens")])
