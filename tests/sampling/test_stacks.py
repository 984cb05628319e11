"""What holds for any stack of rules."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Attentive, Fixed, M, Watched, arguments, run

from mdlm.inference.samplers import resolve_sampler
from mdlm.sampling import decode
from mdlm.sampling.loop import Job, frames


def stack(spec):
    return list(resolve_sampler(spec, {}, {}).rules[2:])


class Erratic(NamedTuple):
    """Logits that have nothing to do with those of the pass before."""

    logits: jax.Array  # [variants, positions, V]
    table: jax.Array
    mask_id = 5
    abilities = frozenset({"embeddings", "shadows", "reflect"})

    def __call__(self, query, last):
        variant = (query.tokens * query.present * (1 + query.positions)).sum(1) % len(self.logits)
        return self.logits[variant[:, None], query.positions[:, -last:]]


class Hasty(NamedTuple):
    """Writes a 1 at position 0 with the 0s after it. Once it sees those, it knows better.

    Its first pass is surest of that 1, and a plain mask there later is not sure of it.
    """

    table = jnp.eye(3)
    mask_id = 2
    abilities = Erratic.abilities

    def __call__(self, query, last):
        zeros = (query.tokens == 0) & (query.positions > 0)
        knows = (query.attention_mask() & zeros[:, None]).any(-1) & jnp.ones_like(zeros)
        untouched = (query.tokens == self.mask_id).all(axis=1)[:, None, None]
        guess = jnp.where(untouched, jnp.array([[[0.0, 9, 0]]]), jnp.array([[[0.0, 1, 0]]]))
        first = jnp.where(knows[..., None], jnp.array([[[9.0, 0, 5]]]), guess)
        rest = jnp.array([[[4.0, 0, 0]]]) - 0.1 * query.positions[..., None] * jnp.eye(3)[:1, None]
        return jnp.where(query.positions[..., None] == 0, first, rest)[:, -last:]


STACKS = ["less+asrd+reflect", "klass+asrd:pass+wino"]
MORE = ["asrd", "wino", "reflect", "revise", "remdm:loop", "ancestral+wino", "entropy+revise"]
MORE += ["less:frontier+reflect", "confidence:dream+asrd", "asrd+revise", "remdm+reflect"]
MORE += ["reflect+revise", "remdm:conf+asrd"]
every_stack = pytest.mark.parametrize(
    "spec", [*STACKS, *(pytest.param(spec, marks=pytest.mark.slow) for spec in MORE)]
)


@pytest.mark.slow
@every_stack
def test_any_logits_end_within_the_bound_with_the_givens_and_no_mask(spec):
    rng, rules = np.random.default_rng(0), stack(spec)
    for trial in range(30):
        logits = rng.normal(size=(7, 10, 6)) * rng.choice([0, 1, 50])
        logits[..., 4:] += rng.choice([0, 200])  # A banned id and the mask.
        if trial % 5 == 0:
            logits[rng.random(logits.shape) < 0.3] = rng.choice([np.nan, np.inf, -np.inf])
        toy = Erratic(jnp.array(logits, jnp.float32), jnp.array(rng.normal(size=(6, 3))))
        rows = np.where(rng.random((4, 10)) < rng.random(), M, rng.integers(0, 4, (4, 10)))
        steps, block_size = (int(rng.integers(0, 9)) * (rng.random() < 0.5) for _ in range(2))
        options = {"steps": steps, "block_size": block_size, "temperature": rng.choice([0.0, 1.0])}
        result = run(toy, rows.tolist(), rules, banned=[4], stop=[3] * (trial % 2), **options)
        assert (result.tokens < 4).all()
        assert (result.tokens == rows)[rows != M].all()
        editable, calls = (rows == M).sum(1), 1 + ("pass" in spec)
        per_position = 1 + sum(rule.extra_steps for rule in rules)
        assert (result.passes <= calls * (steps + 1 if steps else per_position * editable)).all()
        assert steps or "remdm" in spec or not result.capped.any()  # ReMDM uses every step.
        if spec == "less+asrd+reflect" and not steps and not block_size:
            assert (result.passes <= 13 * editable + 1).all()


@pytest.mark.slow
@every_stack
def test_a_row_is_the_same_alone_padded_and_anywhere_in_a_batch(spec):
    toy, row = Attentive.random(0), [1, 2, M, M, 0, M, M, M, M, M]
    settings = {"temperature": 0.8, "block_size": 4}
    alone = run(toy, [row], stack(spec), seeds=[7], **settings)
    rows = [[3] + [M] * 12, [None, None, *row, None], [0] * 13]
    given = arguments(toy, rows, stack(spec), seeds=[1, 7, 2], **settings)
    batch = decode(*given, most_editable=12)
    assert batch.tokens[1, 2:12].tolist() == alone.tokens[0].tolist()
    assert (batch.passes[1], batch.positions[1]) == (alone.passes[0], alone.positions[0])
    assert str(jax.make_jaxpr(decode)(*given)).count("while[") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "settings", "mends"),
    [
        ("threshold", {}, False),
        ("less", {}, False),
        ("asrd", {"check": "off"}, False),
        ("asrd", {"anchor_after": 2}, True),
        ("wino", {}, True),
        ("reflect", {}, True),
        ("revise", {}, True),
        ("less+asrd+reflect", {}, True),
    ],
)
def test_only_revising_rules_undo_an_early_mistake(spec, settings, mends):
    result = run(Hasty(), [[M] * 9], stack(spec), **settings)
    assert result.tokens.tolist() == [[0 if mends else 1] + [0] * 8]


def test_a_stop_that_is_taken_back_stops_nothing():
    assert run(Hasty(), [[M] * 9], stack("threshold"), stop=[1]).kept.sum() == 1
    assert run(Hasty(), [[M] * 9], stack("reflect"), stop=[1]).kept.sum() == 9


def test_asrd_trusts_a_draft_and_a_repair_cut_short_says_so():
    whole, short = (
        run(
            Hasty(),
            [[1] + [0] * 8],
            stack("asrd+reflect"),
            draft=True,
            steps=steps,
            verify_threshold=0.97,
        )
        for steps in (0, 1)
    )
    assert (whole.tokens.any(), whole.passes[0], whole.capped[0]) == (False, 3, False)
    assert (short.tokens[0, 0], short.capped[0]) == (1, True)


def test_reflect_reaches_back_into_earlier_blocks():
    assert not run(Hasty(), [[M] * 3], stack("reflect"), block_size=1).tokens.any()


def test_a_second_pass_is_counted_only_when_it_runs(monkeypatch):
    toy = Watched(Fixed.writing([1] * 6, 0.95))
    monkeypatch.setattr(Watched, "abilities", {"embeddings"}, raising=False)
    monkeypatch.setattr(Watched, "table", jnp.eye(5), raising=False)
    result = run(toy, [[0] + [M] * 5], stack("asrd:pass"))
    assert result.passes[0] == len(toy.masks()) == 3


@pytest.mark.slow
def test_frames_end_as_the_loop_does():
    given = arguments(Attentive.random(2), [[1] + [M] * 11], stack("less+asrd+reflect"))
    seen, result = list(frames(Job(*given))), decode(*given)
    jax.tree.map(np.testing.assert_array_equal, seen[-1].decoded, result)
    assert len(seen) == result.passes[0]
    assert not seen[0].anchored.any() and seen[-1].anchored.any()


def test_a_model_without_the_ability_is_refused():
    with pytest.raises(ValueError, match="wino needs shadow slots"):
        run(Fixed.writing([0]), [[M]], stack("wino"))
