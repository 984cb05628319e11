from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Fixed, M, Watched, run

from mdlm.configs import text
from mdlm.sampling import Stops
from mdlm.sampling.rules.confidence import Confidence
from mdlm.sampling.rules.threshold import Threshold

EOS = 3


class Flooding(NamedTuple):
    """Would answer 0 1 2, but is surest of EOS at the end and before any other EOS."""

    mask_id = 4

    def __call__(self, query, last):
        answer = Fixed.writing([0, 1, 2] + [EOS] * 5, 0.6)(query, last)
        following = jnp.roll(query.tokens, -1, axis=1).at[:, -1].set(EOS)
        sure = Fixed.writing([EOS] * 8, 0.99)(query, last)
        return jnp.where((following == EOS)[..., None], sure, answer)


def answer(result):
    return result.tokens[0][result.kept[0]].tolist()


def test_the_text_recipe_keeps_eos_from_flooding_the_answer():
    stop_last = text.get_config().sampler.stop_last
    assert answer(run(Flooding(), [[M] * 8], Confidence(), stop=[EOS])) == [EOS]
    held = run(Flooding(), [[M] * 8], Confidence(), stop=[EOS], stop_last=stop_last)
    assert (answer(held), held.passes[0]) == ([0, 1, 2, EOS], 4)


def test_no_block_runs_after_eos_and_a_prompts_eos_stops_nothing():
    toy = Fixed.writing([0, 1, EOS] + [2] * 30, np.linspace(0.9, 0.5, 33))
    result = run(toy, [[EOS] + [M] * 32], Confidence(), block_size=4, stop=[EOS])
    assert (answer(result), result.passes[0], result.stopped[0]) == ([1, EOS], 2, True)
    assert result.tokens[0, 2:].tolist() == [EOS] * 31


def test_a_stop_waits_for_the_masks_before_it():
    toy = Fixed.writing([0, 1, EOS, 2], [0.5, 0.6, 0.9, 0.4])
    result = run(toy, [[M] * 4], Confidence(), stop=[EOS])
    assert (answer(result), result.passes[0]) == ([0, 1, EOS], 3)


@pytest.mark.parametrize("stop", [2, 3])
def test_either_stop_id_ends_the_row_and_can_commit_last(stop):
    toy = Watched(Fixed.writing([0, 1, stop, stop], [0.5, 0.6, 0.9, 0.99]))
    result = run(toy, [[M] * 4], Confidence(), stop=[2, 3], stop_last=True)
    assert answer(result) == [0, 1, stop]
    assert toy.masks() == [[0, 1, 2, 3], [0, 2, 3], [2, 3]]


def test_a_pass_that_stops_and_fills_reports_the_stop():
    result = run(Fixed.writing([0, 1, EOS], 0.99), [[M] * 3], Threshold(), stop=[EOS])
    assert (result.passes[0], result.stopped[0]) == (1, True)


def test_stop_strings_match_bytes_find_however_they_are_split():
    pieces, rng = [b"a", b"b", b"ab", b"ba", b"aab", b"c"], np.random.default_rng(0)
    for _ in range(12):
        strings = [bytes(rng.choice([97, 98], n).tolist()) for n in rng.integers(1, 6, 2)]
        tokens, readable = rng.integers(0, 6, (20, 9)), rng.random((20, 9)) < 0.8
        stops = Stops.build(7, strings=strings, pieces=pieces)
        reached = jax.jit(jax.vmap(Stops.reached, (None, 0, 0)))(stops, tokens, readable)
        for row, shown, found in zip(tokens, readable, reached.tolist(), strict=True):
            texts = [b"".join(pieces[t] for t in row[:n][shown[:n]]) for n in range(1, 10)]
            assert found == [any(string in text for string in strings) for text in texts]


def test_a_stop_string_saves_the_passes_after_it():
    stops = Stops.build(5, strings=[b"bc"], pieces=[b"a", b"b", b"c", b"d"])
    result = run(Fixed.writing([1, 2, 1, 2, 0, 0]), [[1] + [M] * 5], Confidence(), stops=stops)
    assert (answer(result), result.passes[0]) == ([2, 1, 2], 3)
