"""Lengths share compiled programs, and a command's second start reads them from disk."""

import dataclasses

import jax
import numpy as np
import pytest
from models import run_of, tiny

from mdlm.inference import decoding
from mdlm.inference.executables import Executables
from mdlm.inference.generation import make_decoder, make_sampler
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.templates import continuation


def model_of(kind, seed=0, **fields):
    run = run_of(kind, **fields)
    return LanguageModel(tiny(kind, seed, **fields), run.tokenizer, run.config)


def text(length):
    return "".join(np.random.default_rng(length).choice([*"abcd"], length))


def test_ten_lengths_compile_once(compiles):
    model = model_of("ar", data__length=512)
    for length, limit in zip(range(10, 201, 21), range(128, 0, -13), strict=True):
        (result,) = model.generate(text(length), "ar", max_tokens=limit, ban=[4])
        assert result.tokens == limit
    assert compiles.count("jit(complete)") == 1


@pytest.mark.parametrize(
    ("kind", "sampler", "length"),
    [
        ("ar", "ar", 64),  # The prompts are longer than the sliding window.
        pytest.param("hybrid", "speculative", 512, marks=pytest.mark.slow),
        pytest.param("separate", "confidence", 512, marks=pytest.mark.slow),
    ],
)
def test_a_prompt_read_in_chunks_gives_the_same_answer(kind, sampler, length, monkeypatch):
    model, texts = model_of(kind, data__length=length), [text(n) for n in (0, 32, 33, 150)]
    options = {"max_tokens": 9, "temperature": 1.0, "ban": [4]}
    chunked = model.generate(texts, sampler, **options)
    monkeypatch.setattr(decoding, "_COARSE_BUCKETS", (32, 32))
    for found, expected in zip(chunked, model.generate(texts, sampler, **options), strict=True):
        assert (found.text, found.passes) == (expected.text, expected.passes)
        assert found.positions == expected.positions
        np.testing.assert_allclose(found.log_probs, expected.log_probs, atol=1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="programs are kept only on a CPU")
def test_stored_programs_serve_only_what_they_were_made_for(tmp_path, compiles):
    def write(model, folder, **settings):
        sampler = make_sampler(model, "confidence", {"temperature": 1.0, **settings})
        decoder = make_decoder(model, sampler, (), 0)
        decoder = dataclasses.replace(decoder, executables=Executables(folder))
        return decoder.generations([continuation(model.description, "", [0, 1], 8)], 1)

    write(model_of("full"), None)
    jax.clear_caches()
    first = write(model_of("full"), None)  # This program comes from JAX's folder.
    assert write(model_of("full"), tmp_path) == first
    (stored,) = tmp_path.iterdir()
    jax.clear_caches()
    compiles.clear()
    assert write(model_of("full"), tmp_path) == first
    other = write(model_of("full", 1), tmp_path, steps=2)  # Weights and numbers are inputs.
    assert "jit(complete)" not in compiles and [*tmp_path.iterdir()] == [stored]
    assert other == write(model_of("full", 1), None, steps=2) != first

    stored.write_bytes(stored.read_bytes()[:-100])
    assert write(model_of("full"), tmp_path) == first
    write(model_of("full"), tmp_path, order="margin")
    assert write(model_of("full", model__rope_base=3.0), tmp_path) != first
    assert len([*tmp_path.iterdir()]) == 3
