"""Gaps of free length."""

import re
import string
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import TINY, overrides
from models import around, tiny

import mdlm
from mdlm.cli import export, train
from mdlm.data.rows import Batch
from mdlm.objectives.edit import Edit
from mdlm.sampling.editing import edited

LETTERS = "abcdefghijklmnop"


class Counting(NamedTuple):
    """Knows that letters follow the alphabet. It reads the nearest visible one on either side."""

    unused: int = 0
    mask_id = len(LETTERS) + 1
    abilities = frozenset({"edit"})

    def guesses(self, query):
        offsets, slots = query.tokens - query.positions, jnp.arange(query.tokens.shape[1])[None]
        shown = query.present & (query.tokens != self.mask_id)
        left = jax.lax.cummax(jnp.where(shown, slots, -1), axis=1)
        right = jax.lax.cummin(jnp.where(shown, slots, slots.size), axis=1, reverse=True)
        left, right = jnp.where(left < 0, right, left), jnp.where(right == slots.size, left, right)
        guesses = (jnp.take_along_axis(offsets, x, 1) + query.positions for x in (left, right))
        return *guesses, jnp.take_along_axis(query.tokens, right, 1)

    def __call__(self, query, last):
        left, right, _ = (jax.nn.one_hot(x, self.mask_id + 1) for x in self.guesses(query))
        return (5 * left + 4 * right)[:, -last:]

    def edits(self, query, last):
        left, right, following = self.guesses(query)
        moves = 20.0 * jnp.stack([right > left, left >= following], axis=-1)[:, -last:]
        return jnp.concatenate([self(query, last), moves], axis=-1)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["edit", "confidence"])
def test_free_gaps_take_the_length_that_fits(sampler):
    texts = [
        "ab<mask:?>de",
        "ab<mask:?>cd",
        "b<mask:?>mn",
        "a<mask:?>d<mask:2>gh<mask:?>o",
        "a<mask>c",
    ]
    results = around(Counting(), LETTERS).generate(texts, sampler, infill=True, max_gap=12)
    expected = ["abcde", "abcd", LETTERS[1:14], LETTERS[:15], "abc"]
    assert [result.text for result in results] == expected
    assert {result.finish for result in results} == {"filled"}
    if sampler == "confidence":  # Each length of 0 to 12 is filled, and then scored in 8 passes.
        assert results[0].passes == sum(range(13)) + 13 * 8


def test_editing_keeps_to_its_limits():
    def text(**options):
        (result,) = around(Counting(), LETTERS).generate(
            "a<mask:?>p", "edit", infill=True, **options
        )
        return len(result.text) - 2, result.passes, result.finish

    assert text(max_gap=6) == (6, 8, "filled")
    assert text(expansions=1) == (5, 6, "filled")
    assert text(steps=3) == (7, 4, "step_cap")


@pytest.mark.slow
def test_editing_follows_a_bias_and_guidance_as_the_denoising_loop_does():
    model, options = around(tiny("edit")), {"infill": True, "guidance_scale": 8.0}
    (biased,) = model.generate("a<mask:3>b", "edit", infill=True, logit_bias={"c": 99})
    assert biased.text == "acccb"
    prompts = [f"{a}{b}<mask>" for a in "abcd" for b in "abcd"]
    edit, denoise = (model.generate(prompts, name, **options) for name in ("edit", "confidence"))
    assert [(x.text, x.passes) for x in edit] == [(x.text, x.passes) for x in denoise]
    assert [x.text for x in edit] != [x.text for x in model.generate(prompts, "edit", infill=True)]
    with pytest.raises(mdlm.InputError, match="guidance needs fixed positions"):
        model.generate("a<mask:?>b", "edit", **options)


def test_batches_with_and_without_free_gaps_may_follow_each_other():
    model, gaps = around(Counting(), LETTERS), ["a<mask:2>d", "a<mask:?>d"]
    results = model.generate(gaps, "edit", infill=True, batch_size=1, max_gap=6)
    assert [result.text for result in results] == ["abcd"] * 2


@pytest.mark.slow
def test_a_search_leaves_out_lengths_that_cannot_match():
    (result,) = around(Counting(), LETTERS).generate("a<mask:?>d", infill=True, regex="a.{3,4}d")
    assert re.fullmatch("a.{3,4}d", result.text) and result.passes == 3 + 4 + 2 * 8
    options = {"infill": True, "regex": "ab{2}cd{3}e"}
    assert (
        around(Counting(), LETTERS).generate("a<mask:?>c<mask:?>e", **options)[0].text == "abbcddde"
    )


@pytest.mark.parametrize(
    ("before", "at", "move", "sweep", "after"),
    [
        ("aMM..b", 1, "expand", True, "aMMM.b"),
        ("aMc.Mb", 1, "expand", True, "aMMcMb"),
        ("aMcMMb", 3, "delete", True, "aMc..b"),
        ("aMcMMb", 3, "delete", False, "aMcM.b"),
        ("aMcMMb", 1, "delete", True, "ac...b"),
    ],
)
def test_the_worked_examples(before, at, move, sweep, after):
    tokens, gaps = jnp.array([*map(ord, before)]), jnp.array([0, 1, 1, 1, 1, 0])
    row = tokens, tokens != ord("."), gaps, tokens == ord("M"), jnp.int32(at)
    tokens, present = edited(*row, jnp.bool(move == "expand"), jnp.bool(move == "delete"), sweep)
    assert (
        "".join(chr(x) if there else "." for x, there in zip(tokens, present, strict=True)) == after
    )


def test_training_rows_spell_their_text():
    size, rows = 28, np.tile(np.arange(26), (300, 1))
    rows[::3, 20:] = -1
    objective = Edit(mask_id=27, vocab_size=size, max_gap=8, generation=0.2)
    noised = jax.device_get(jax.jit(objective.corrupt)(jax.random.key(0), Batch.of(rows, 3)))
    symbols = [
        *string.ascii_lowercase,
        "",
        "",
        "[a-z]{2,}",
        "",
    ]  # Expand is two or more; delete none.
    for labels, present, masked, free in zip(*noised[:4], strict=True):
        assert re.match("".join(symbols[x] for x in labels[present]), string.ascii_lowercase)
        assert not masked[:3].any() and masked[present & (labels >= size)].all()
        assert free or (labels[present] < size).all()
    shares = [(noised.labels == move).any(axis=1).mean() for move in (size, size + 1)]
    assert min(shares) > 0.1


@pytest.mark.slow
def test_a_trained_model_expands_and_deletes_and_exports(tmp_path):
    (tmp_path / "letters.txt").write_text("abcdefgh" * 100)
    fields = {"data.path": tmp_path / "letters.txt", "data.length": 16, "train.batch_size": 32}
    flags = [*TINY, *overrides(fields | {"data.tokenizer": "chars", "optimizer.name": "adamw"})]
    train.main(["--config=text", *flags, "--config.train.steps=150", f"--workdir={tmp_path}/base"])
    more = {"init": tmp_path / "base", "train.steps": 1200, "objective.max_gap": 6}
    more["optimizer.learning_rate"] = 0.01
    train.main(["--config=text:edit", *flags, *overrides(more), f"--workdir={tmp_path}/edit"])
    export.main([f"--checkpoint={tmp_path}/edit", f"--output={tmp_path}/out"])
    for name in ("edit", "out"):
        texts = ["gha<mask:?>cde", "gha<mask:?>gha"]
        results = mdlm.load(tmp_path / name).generate(texts, infill=True, max_gap=6)
        assert [result.text for result in results] == ["ghabcde", "ghabcdefgha"]
