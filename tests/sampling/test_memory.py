"""Logits for one block, or for a few rows at a time, give the tokens that all logits give."""

import jax
import numpy as np
import pytest
from toys import Attentive, M, Mixture, arguments

from mdlm.sampling import Rule, Sampler, chunks, decode, rules
from mdlm.sampling.rules.less import Less

STACKS = {
    "ancestral": {},
    "confidence": {"order": "margin"},
    "entropy": {},
    "klass": {"threshold": 0.3, "max_kl": 0.3},
    "less": {"threshold": 0.4, "patience": 1, "form": "frontier"},
    "remdm": {"remasking": "conf"},
    "threshold+revise": {},
    "tiebreak": {},
    "wino": {},
    "asrd": {"scope": "block"},
    "klass+asrd": {"scope": "block", "check": "pass"},
}
ROWS = [[1, *[M] * 15], [None, 2, M, M, 0, M, M, M, 3, *[M] * 6, None], [0] * 16, [M] * 16]


class WholeWindow(Rule):
    """Does nothing, and has no `block_span`."""


def stack(spec):
    return [rules.named(name)() for name in spec.split("+")]


@pytest.mark.parametrize(
    "spec", [x if "+" in x else pytest.param(x, marks=pytest.mark.slow) for x in STACKS]
)
def test_rules_that_see_only_their_block_write_the_same(spec):
    for seed, (block_size, steps) in enumerate([(4, 0), (5, 3), (1, 0), (3, 9), (20, 0), (6, 40)]):
        settings = STACKS[spec] | {"block_size": block_size, "temperature": seed % 2}
        settings |= {"steps": steps, "stop": [4] * (seed > 3), "stop_last": seed == 4}
        block, window = (
            arguments(Attentive.random(seed), ROWS, [*stack(spec), *extra], **settings)
            for extra in ([], [WholeWindow()])
        )
        assert (block[1].block_slots, window[1].block_slots) == (32, 0)
        block, window = decode(*block), decode(*window)
        for field in ("tokens", "kept", "passes", "capped"):
            np.testing.assert_array_equal(getattr(block, field), getattr(window, field), field)


def test_a_subclass_does_not_inherit_the_block_span():
    class Mine(Less):
        pass

    assert Sampler.of(Less(), block_size=40).block_slots == 64
    assert Sampler.of(Mine(), block_size=40).block_slots == 0


def test_chunks_of_rows_and_of_positions_write_the_same(monkeypatch):
    given = arguments(Mixture.random(0), ROWS, stack("klass"), temperature=0.9, top_p=0.9)
    whole = decode(*given)
    monkeypatch.setattr(chunks, "LOGITS_AT_ONCE", 2 * 16 * 6)
    monkeypatch.setattr(chunks, "_DRAWN_AT_ONCE", 5 * 6)
    chunked = jax.jit(lambda *x: decode.__wrapped__(*x)).trace(*given)
    assert "f32[2,4,6]" in str(chunked.jaxpr)  # Two rows of four positions.
    jax.tree.map(np.testing.assert_array_equal, chunked.lower().compile()(*given), whole)
