"""Rows that take the place of finished ones give the answers of static batches."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from models import around, run_of, tiny
from toys import Fixed

import mdlm
from mdlm.data.files import Record
from mdlm.data.tokenizers import CharTokenizer
from mdlm.inference.generation import make_decoder, make_sampler
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.templates import make_templates
from mdlm.sampling import Rule, best
from mdlm.sampling.denoiser import Wrapper

PROMPTS = ["".join(x) for n in (1, 2, 3) for x in itertools.product("abc", repeat=n)][:23]


def generations(decoder, templates, first=0):
    return [g for batch in decoder.batches(templates, 4, first) for g in batch.generations]


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [
        ("full", "less+asrd"),
        ("block", "threshold"),
        pytest.param("hybrid", "speculative", marks=pytest.mark.slow),
    ],
)
def test_refilled_batches_give_the_same_answers_in_the_same_order(kind, sampler, compiles):
    model = LanguageModel(tiny(kind), CharTokenizer("abcd"), run_of(kind).config)
    decoder = make_decoder(model, make_sampler(model, sampler, {"temperature": 1.0}), (), 3)
    templates = make_templates(
        model.description, [Record(p, {}, "") for p in PROMPTS], max_tokens=9
    )
    refilled = generations(decoder, templates)
    assert compiles.count("jit(exchange)") == 1 and "jit(complete)" not in compiles
    assert refilled == generations(dataclasses.replace(decoder, refill=False), templates)
    assert refilled[6:] == generations(decoder, templates, first=6)
    assert len({g.passes for g in refilled}) > 1


def test_a_refilled_batch_makes_fewer_model_calls():
    calls = []

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Counted(Wrapper):
        def __call__(self, query, last):
            jax.debug.callback(lambda: calls.append(1))
            return self.denoiser(query, last)

    model = around(Counted(Fixed(jnp.zeros((32, 6)))))
    gaps = ["<mask:16>", "a<mask>", "b<mask>"] * 4
    results = model.generate(gaps, "confidence", infill=True, batch_size=3)
    jax.effects_barrier()
    assert [g.passes for g in results] == [16, 1, 1] * 4
    assert len(calls) <= 34  # Static batches make 64.


def test_a_users_rule_may_rely_on_its_rows_number():
    class ByNumber(Rule):
        def commit(self, state, row, prediction):
            return best(prediction.top_prob, prediction.candidates, row.number + 1), state

    model = around(Fixed(jnp.zeros((32, 6))))
    results = model.generate(["<mask:4>"] * 4, ByNumber(), infill=True, batch_size=2)
    assert [g.passes for g in results] == [4, 2] * 2


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [
        ("full", "threshold"),
        pytest.param("block", "confidence", marks=pytest.mark.slow),
        pytest.param("hybrid", "speculative", marks=pytest.mark.slow),
    ],
)
def test_rows_with_their_own_settings_share_one_program_and_equal_their_own_runs(
    kind, sampler, compiles
):
    model = LanguageModel(tiny(kind), CharTokenizer("abcd"), run_of(kind).config)
    prompts = ["a", "a", "bc", "c", "abc", "d"]
    lists = {
        "temperature": [0.0, 1.0, 2.0, 0.5, 0.0, 1.5],
        "seed": [1, 2, 3, 4, 5, 6],
        "max_tokens": [3, 9, 5, 8, 4, 7],
        "regex": ["a+b", "(ab|cd)+", "a+b", "[bc]{4}d?", "(ab|cd)+", "[bc]{4}d?"],
    }
    together = model.generate(prompts, sampler, batch_size=2, **lists)
    assert compiles.count("jit(exchange)") == 1 and "jit(complete)" not in compiles
    for index, (prompt, result) in enumerate(zip(prompts, together, strict=True)):
        own = {name: values[index] for name, values in lists.items()}
        assert [result] == model.generate(prompt, sampler, **own)
        assert re.fullmatch(own["regex"], result.text)


@pytest.mark.parametrize("kind", ["full", pytest.param("block", marks=pytest.mark.slow)])
def test_rows_keep_their_own_stops_and_steps(kind, compiles):
    model = LanguageModel(tiny(kind), CharTokenizer("abcd"), run_of(kind).config)
    options = {"max_tokens": 8, "temperature": 3.0, "logit_bias": {4: -99}}
    lists = {"stop": [["a"], ["bc", 3], [], ["a"]], "steps": [8, 2, 3, 4]}
    together = model.generate(PROMPTS[:4], "confidence", batch_size=2, **options, **lists)
    assert compiles.count("jit(exchange)") == 1 and "jit(complete)" not in compiles
    for prompt, stop, steps, result in zip(PROMPTS, *lists.values(), together, strict=False):
        assert [result] == model.generate(prompt, "confidence", stop=stop, steps=steps, **options)
    assert {"stop", "length"} == {result.finish for result in together}


@pytest.mark.slow
def test_settings_that_shape_the_program_split_the_prompts_into_groups():
    model = around(Fixed(jnp.zeros((32, 6))))
    lists = {"ban": [["a"], [], ["a"]], "regex": [None, "d+", None], "max_tokens": [2, 3, 4]}
    results = model.generate(["a", "b", "c"], "confidence", **lists)
    assert [result.text for result in results] == ["bb", "ddd", "bbbb"]


@pytest.mark.slow
def test_a_guided_row_keeps_its_negative_prompt_when_it_is_refilled():
    model = LanguageModel(tiny("full"), CharTokenizer("abcd"), run_of("full").config)
    options = {"max_tokens": 6, "guidance_scale": 3.0, "negative_prompt": "d"}
    refilled = model.generate(PROMPTS[:8], "threshold", batch_size=2, **options)
    assert refilled == model.generate(PROMPTS[:8], "threshold", batch_size=8, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": [1]}, "seed has 1 values for 2 prompts"),
        ({"temperature": [1.0, -1.0]}, "prompt 2: temperature is -1.0"),
        ({"order": ["margin", "best"]}, "order is 'best'"),
    ],
)
def test_a_list_that_rows_cannot_follow_is_refused(options, message):
    with pytest.raises(mdlm.InputError, match=message):
        around(Fixed(jnp.zeros((32, 6)))).generate(["a", "b"], "confidence", **options)
