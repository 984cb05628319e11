"""What the loop guarantees under every rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Fixed, M, Mixture, Watched, arguments, run

from mdlm.sampling import Rule, Sampler, decode, rules
from mdlm.sampling.rules.ancestral import Ancestral
from mdlm.sampling.rules.confidence import Confidence
from mdlm.sampling.rules.less import Less
from mdlm.sampling.rules.threshold import Threshold

RULES = {name: rules.named(name)() for name in rules.names()}
RULES = {name: rule for name, rule in RULES.items() if not rule.revises and not rule.loop}
RULES |= {"frontier": Less(form="frontier"), "random": Confidence(order="random")}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


@every_rule
def test_a_row_is_the_same_alone_padded_and_anywhere_in_a_batch(rule):
    toy, row = Mixture.random(0), [1, 2, M, M, 0, M, M, M, M, M]
    settings = {"temperature": 0.8, "top_p": 0.9, "block_size": 4}
    alone = run(toy, [row], rule, seeds=[7], **settings)
    rows = [[3] + [M] * 13, [None] * 4 + row, [0] * 14, [None, *row, None, None, None]]
    batch = run(toy, rows, rule, seeds=[1, 7, 2, 7], **settings)
    assert (
        batch.tokens[1, 4:].tolist() == batch.tokens[3, 1:11].tolist() == alone.tokens[0].tolist()
    )
    assert batch.passes[1] == batch.passes[3] == alone.passes[0]
    assert batch.positions[1] == batch.positions[3] == alone.positions[0]
    assert batch.passes[2] == 0


@every_rule
def test_any_logits_end_in_time_with_the_givens_and_no_banned_token(rule):
    rng = np.random.default_rng(0)
    for trial in range(40):
        logits = rng.normal(size=(12, 6)) * rng.choice([0, 1, 50])
        logits[:, [4, 5]] = 200  # A padded-vocabulary id and the mask.
        if trial % 4 == 0:
            logits[rng.random(logits.shape) < 0.5] = rng.choice([np.nan, np.inf, -np.inf])
        rows = np.where(rng.random((4, 12)) < rng.random(), M, rng.integers(0, 4, (4, 12)))
        steps = int(rng.integers(0, 8))
        result = run(
            Fixed(jnp.array(logits, jnp.float32)),
            rows.tolist(),
            rule,
            banned=[4],
            stop=[3] if trial % 2 else [],
            stop_last=trial % 3 == 0,
            steps=steps,
            block_size=int(rng.integers(0, 6)),
            temperature=rng.choice([0.0, 1e-30, 1.0]),
            top_k=int(rng.integers(0, 8)),
        )
        assert (result.tokens < 4).all()
        assert (result.tokens == rows)[rows != M].all()
        assert (result.passes <= (steps + 1 if steps else (rows == M).sum(1))).all()
        assert steps or not result.capped.any()


def test_the_cap_fills_greedily_in_one_counted_pass():
    toy = Fixed.writing([1] * 30, 0.3)
    result = run(toy, [[M] * 30], Threshold(), steps=2, temperature=1.0)
    assert (result.passes[0], result.capped[0]) == (3, True)
    assert (result.tokens == 1).sum() >= 28


def test_a_rule_that_never_commits_still_ends():
    class Idle(Rule):
        def commit(self, state, row, prediction):
            return ~row.editable, state

    result = run(Fixed.writing([1] * 4), [[2, M, M, M]], Idle())
    assert (result.tokens.tolist(), result.passes[0], result.capped[0]) == ([[2, 1, 1, 1]], 4, True)


def test_nothing_has_to_divide_and_spare_steps_cost_nothing():
    toy = Watched(Fixed.writing([1] * 13))
    result = run(toy, [[M] * 13], Confidence(), block_size=5, steps=7)
    assert toy.order() == [[0, 1], [2, 3], [4], [5, 6], [7, 8], [9], [10, 11, 12]]
    assert result.tokens.tolist() == [[1] * 13]
    assert run(toy.toy, [[M] * 13], Confidence(), block_size=5, steps=100).passes == 13
    assert run(toy.toy, [[M] * 13], Ancestral(), steps=100_000).passes <= 13


@pytest.mark.parametrize("rule", [Ancestral(), Less(), Threshold()])
def test_passes_and_positions_are_what_the_model_was_shown(rule):
    toy = Watched(Mixture.random(3))
    result = run(toy, [[None, 1] + [M] * 10], rule, steps=5)
    assert result.passes[0] == len(toy.masks())
    assert result.positions[0] == 11 * len(toy.masks())


def test_only_the_window_gets_logits():
    toy, sampler, canvas, *rest = arguments(Mixture.random(0), [[1, 2, 3, M, M]], Less())
    whole = decode(toy, sampler, canvas, *rest)
    window = decode(toy, sampler, canvas._replace(editable=canvas.editable[:, 3:]), *rest)
    assert window.tokens.tolist() == whole.tokens[:, 3:].tolist()


@every_rule
def test_a_generation_is_one_loop_with_no_host_call(rule):
    program = str(jax.make_jaxpr(decode)(*arguments(Mixture.random(0), [[M] * 4], rule)))
    assert program.count("while[") == 1
    assert "callback" not in program


def test_new_thresholds_seeds_and_weights_do_not_compile(compiles):
    rows = [[M] * 9] * 3
    run(Mixture.random(0), rows, Less(), block_size=8)
    assert compiles.count("jit(decode)") == 1
    changes = {"threshold": 1, "patience": 0, "temperature": 1, "top_k": 2, "top_p": 0.5}
    run(Mixture.random(1), rows, Less(), seeds=[4, 5, 6], steps=3, block_size=2, **changes)
    assert compiles.count("jit(decode)") == 1


@pytest.mark.parametrize(
    ("stack", "settings", "message"),
    [
        ([], {}, "no rule of the stack commits"),
        ([Less(), Threshold()], {}, "less and threshold each decide what to commit"),
        ([Less()], {"treshold": 1}, "'treshold'"),
        ([Less()], {"threshold": 1.5}, "from 0 to 1"),
        ([Less()], {"temperature": float("nan")}, "0 or more"),
        ([Less()], {"steps": 2.5}, "whole number"),
        ([Less()], {"form": "blocks"}, "block, frontier"),
        ([Less()], {"stop_last": "no"}, "true or false"),
    ],
)
def test_bad_samplers_are_refused(stack, settings, message):
    with pytest.raises(ValueError, match=message):
        Sampler.of(*stack, **settings)
