"""Rows that take the place of finished ones give the answers of static batches."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import pytest
from models import around, run_of, tiny
from toys import Fixed

from mdlm.data.files import Record
from mdlm.data.tokenizers import CharTokenizer
from mdlm.inference.generation import LanguageModel, make_decoder, make_sampler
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
    templates = make_templates(model, [Record(p, {}, "") for p in PROMPTS], max_tokens=9)
    refilled = generations(decoder, templates)
    assert compiles.count("jit(exchange)") == 1 and "jit(decode)" not in compiles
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
