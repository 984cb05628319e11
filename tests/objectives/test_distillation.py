"""The losses of distillation, against enumeration and figures worked out by hand."""

import dataclasses
import itertools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import MASK, tiny
from toys import M, Mixture

from mdlm.data.rows import Batch
from mdlm.model.params import params_of, with_params
from mdlm.objectives.base import Context
from mdlm.objectives.grpo import Grpo
from mdlm.objectives.masked import Masked
from mdlm.objectives.progressive import Progressive, ProgressiveExamples
from mdlm.objectives.rollouts import NEVER, Rollouts, Targets, WithData, phases, roll_out
from mdlm.objectives.rounds import Rounds
from mdlm.objectives.trajectory import InBlocks, Trajectory, TrajectoryExamples
from mdlm.sampling import Sampler, Stops
from mdlm.sampling.denoiser import Wrapper
from mdlm.sampling.rules.confidence import Confidence
from mdlm.sampling.rules.tiebreak import Tiebreak

KEY, ROUNDS = jax.random.key(0), Rounds((2, 1), 10)
TOY = Mixture.random(3, components=3, length=6, tokens=2, spread=0.4)


class ByToken(NamedTuple):
    """Every slot predicts the row of `probs` that the row's first token names. The mask is 2."""

    probs: jax.Array
    mask_id = 2

    def __call__(self, query, last):
        probs = self.probs[query.tokens[:, 0]]
        return jnp.pad(jnp.log(probs), [(0, 0), (0, 0), (0, 1)])


def logs(*probs):
    return Targets(jnp.log(jnp.array([[[*p, 0.0] for p in probs]])))


def dense(targets):
    return targets.log_probs().whole()


def rollouts_of(model, batch, *rules, stop=(), **settings):
    sampler, size = Sampler.of(Confidence(), *rules, **settings), model.mask_id + 1
    shared = Stops.build(size, stop), jnp.zeros(size, bool)
    return jax.jit(roll_out)(model, sampler, batch, KEY, *shared)


def greedy_trajectory(row):
    """The toy's decoding of one token a pass: each state, and the position that it reveals."""
    row = list(row)
    while M in row:
        probs = TOY.posterior(row)
        at = max((i for i, token in enumerate(row) if token == M), key=lambda i: probs[i].max())
        yield tuple(row), at
        row[at] = probs[at].argmax()


@pytest.mark.parametrize(("direction", "nats"), [("reverse", 0.311239), ("forward", 0.226289)])
def test_both_divergences(direction, nats):
    student, shown = ByToken(jnp.full((3, 1, 2), jnp.array([0.6, 0.4]))), jnp.array([[2]])
    examples = ProgressiveExamples(
        Batch.of(np.array([[0]])), shown, logs((0.9, 0.1)), jnp.ones((1, 1))
    )
    total, count = Progressive(rounds=ROUNDS, divergence=direction).loss(student, examples)
    assert float(total / count) == pytest.approx(nats, abs=1e-5)


def test_ancestral_targets_have_the_enumerated_distribution():
    start, share, rows = [1, M, M, M], 0.4, 20_000
    first, expected = TOY.posterior(start), {}
    for after in itertools.product([M, 0, 1], repeat=3):
        odds = [1 - share if x == M else share * first[i, x] for i, x in enumerate(after, 1)]
        second = TOY.posterior([1, *after])
        target = tuple((second if x == M else first)[i, 0] for i, x in enumerate(after, 1))
        target = tuple(np.round(target, 9))
        expected[target] = expected.get(target, 0) + np.prod(odds)

    batch = Batch.of(np.ones((rows, 4), int), prompt_length=1)
    masked, left = jnp.asarray(batch.targets), jnp.full((rows, 4), 1 / share)
    examples = jax.jit(Progressive(rounds=ROUNDS).walk)(KEY, TOY, batch, masked, left)
    distance = np.abs(np.exp(dense(examples.q)[:, None, 1:, 0]) - np.array([*expected])[None]).max(
        -1
    )
    assert distance.min(axis=1).max() < 1e-5
    found = np.bincount(distance.argmin(axis=1), minlength=len(expected)) / rows
    np.testing.assert_allclose(found, [*expected.values()], atol=0.012)


@pytest.mark.parametrize(("step", "revealed"), [(10, 0.25), (11, 0.5), (999, 0.5)])
def test_a_teachers_step_reveals_its_share_of_the_row_and_doubles_each_round(step, revealed):
    class Counting(NamedTuple):  # Its prediction tells how many masks it saw.
        mask_id = 2

        def __call__(self, query, last):
            share = (query.tokens == 2).mean(axis=1, keepdims=True) + 0.0 * query.tokens
            return jnp.log(jnp.stack([share, 1 - share, share], -1) + 1e-9)

    batch = Batch.of(np.zeros((200, 256), int))
    examples = Progressive(rounds=ROUNDS).corrupt(KEY, batch, Context(Counting(), step=step))
    before = (examples.shown == 2).mean(axis=1)
    after = np.exp(dense(examples.q)[..., 0]).min(axis=1, where=examples.shown == 2, initial=1)
    assert float((before - after)[before > 0.6].mean()) == pytest.approx(revealed, abs=0.01)


def test_with_one_teacher_step_the_first_loss_is_0():
    objective, batch = Progressive(rounds=ROUNDS, teacher_steps=1), Batch.of(np.ones((8, 6), int))
    examples = objective.corrupt(KEY, batch, Context(TOY))
    assert examples.weight.any() and abs(objective.loss(TOY, examples)[0]) < 1e-6


def test_targets_along_the_teachers_own_decoding():
    batch = Batch.of(np.ones((1, 6), int), prompt_length=1)
    rollouts, steps = rollouts_of(TOY, batch), list(greedy_trajectory([1, *[M] * 5]))
    assert [rollouts.order[0, at] for _, at in steps] == [0, 1, 2, 3, 4]
    objective = Progressive(rounds=ROUNDS, updates=3)
    for update in range(3):  # The updates of a rollout visit each pair of steps.
        examples = objective.corrupt(KEY, rollouts, Context(TOY, update=update))
        state, revealed = steps[2 * update]
        assert tuple(np.where(examples.shown[0] == 2, M, examples.shown[0])) == state
        for at in np.flatnonzero(np.array(state) == M):
            source = state if at == revealed else steps[2 * update + 1][0]
            expected = TOY.posterior(source)[at]
            np.testing.assert_allclose(np.exp(dense(examples.q)[0, at, :2]), expected, atol=1e-5)
        np.testing.assert_allclose(examples.weight[0], (np.array(state) == M) / state.count(M))


def test_a_teacher_that_goes_to_the_end_gives_each_mask_its_prediction_at_its_reveal():
    batch = Batch.of(np.ones((2, 6), int), prompt_length=2)
    rollouts = rollouts_of(TOY, batch).only(jnp.array([True, False]))
    steps = list(greedy_trajectory([1, 1, *[M] * 4]))
    objective = Progressive(rounds=ROUNDS, teacher_steps=0, updates=2)
    for update in range(2):
        examples = objective.corrupt(KEY, rollouts, Context(TOY, update=update))
        assert tuple(np.where(examples.shown[0] == 2, M, examples.shown[0])) == steps[2 * update][0]
        for state, at in steps[2 * update :]:
            expected = TOY.posterior(state)[at]
            np.testing.assert_allclose(np.exp(dense(examples.q)[0, at, :2]), expected, atol=1e-5)
        assert examples.weight.sum(axis=1).tolist() == [1, 0]


def test_a_tiebreak_always_takes_the_same_of_two_right_answers():
    for lean in (0.4, 0.6):  # The answers are 2 1 0 and 2 0 1, and the model leans to either.
        answers = [[2, 1, 0]] * round(10 * lean) + [[2, 0, 1]] * round(10 - 10 * lean)
        toy = Mixture(jnp.eye(3)[jnp.array(answers)] * 0.997 + 0.001)
        sampler, batch = Sampler.of(Tiebreak()), Batch.of(np.zeros((1, 3), int))
        rollouts = jax.jit(roll_out)(toy, sampler, batch, KEY, Stops.build(4), jnp.zeros(4, bool))
        assert (rollouts.tokens.tolist(), rollouts.order.tolist()) == ([[2, 0, 1]], [[0, 1, 2]])
        assert np.exp(dense(rollouts.targets(toy))[0, 1]).tolist() == [1, 0, 0, 0]


def test_phases_cover_each_rollout_evenly():
    drawn = np.array([phases(jax.random.key(u), (5, 3), u, 4) for u in range(4)])
    assert (np.sort((4 * drawn).astype(int), axis=0) == np.arange(4)[:, None, None]).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["block", "tied"])
def test_a_block_teachers_record_is_what_training_sees(kind):
    teacher = tiny(kind)
    batch = Batch.of(np.random.default_rng(0).integers(0, 4, (3, 12)), np.array([0, 3, 6]))
    rollouts = rollouts_of(teacher, batch, steps=6)
    assert (np.diff(rollouts.order.reshape(3, 3, 4).max(axis=2))[0] == 2).all()
    objective = Progressive(rounds=ROUNDS, block_size=4, teacher_steps=1)
    examples = jax.jit(objective.corrupt)(KEY, rollouts, Context(teacher))
    # Each block's first reveals were predicted from this very state, through the cache.
    order = np.where(examples.shown == MASK, rollouts.order, NEVER).reshape(3, 3, 4)
    next_ones = (order == order.min(axis=2, keepdims=True)).reshape(3, 12) & (
        examples.shown == MASK
    )
    assert next_ones.sum() >= 8
    recorded = np.exp(dense(rollouts.targets(teacher))[next_ones])
    np.testing.assert_allclose(np.exp(dense(examples.q)[next_ones]), recorded, atol=1e-4)


def test_nothing_beyond_a_stop_is_scored_and_padding_gives_no_length_away():
    ends = ByToken(jnp.full((3, 5, 2), jnp.array([[1, 1], [9, 1], [1, 5], [2, 1], [2, 1]])))
    rollouts = rollouts_of(ends, Batch.of(np.array([[0, 0, -1, -1, -1]]), 1), stop=[1])
    assert rollouts.order.tolist() == [[-1, 0, 1, NEVER, NEVER]]
    assert rollouts.kept.tolist() == [[False, True, True, False, False]]
    examples = Progressive(rounds=ROUNDS).corrupt(KEY, rollouts, Context(ends))
    assert examples.shown.tolist() == [[0, 2, 2, 2, 2]]
    assert examples.weight.tolist() == [[0, 0.5, 0.5, 0, 0]]


def written_in(order):
    order = jnp.array([order])
    targets = Targets(jnp.zeros((*order.shape, 3)))
    return Rollouts(Batch.of(np.zeros(order.shape, int)), 0 * order, order, order >= 0, targets)


@pytest.mark.parametrize(("shown", "late"), [(0, 4), (1, 4), (3, 4), (4, 6), (5, 6)])
def test_the_late_state_ends_the_early_ones_block(shown, late):
    order = np.array([3, -1, 0, 5, 1, 4, 2])
    pair = Trajectory(span=4).pair(written_in(order), jnp.array([shown]), TOY)
    assert (pair.early[0] == 2).tolist() == (order >= shown).tolist()
    assert (pair.late[0] == 2).tolist() == (order >= late).tolist()
    assert (pair.between[0] > 0).tolist() == ((order >= shown) & (order < late)).tolist()
    assert (pair.beyond[0] > 0).tolist() == (order >= late).tolist()


def test_a_full_sequence_teacher_writes_in_the_students_blocks():
    batch = Batch.of(np.ones((1, 6), int), prompt_length=1)
    rollouts = rollouts_of(TOY, batch, InBlocks(span=2))
    assert np.sort(rollouts.order.reshape(3, 2)).ravel().tolist() == [-1, 0, 1, 2, 3, 4]
    pair = Trajectory(span=2, in_blocks=True).pair(rollouts, jnp.array([1]), TOY)
    assert (pair.late[0] == 2).tolist() == [False] * 4 + [True] * 2


def one_pair(label, between, beyond):
    early, late, tokens = jnp.array([[2, 2]]), jnp.array([[0, 2]]), jnp.array([[label, 0]])
    weights = jnp.array([between], float), jnp.array([beyond], float)
    return TrajectoryExamples(early, late, tokens, logs((0.9, 0.1), (0.5, 0.5)), *weights)


def test_the_two_terms_of_cdlm_and_no_gradient_through_the_late_state():
    late, early = [[0.5, 0.5], [0.8, 0.2]], [[0.6, 0.4], [0.5, 0.5]]
    student, pair = ByToken(jnp.array([late, late, early])), one_pair(0, [1, 0], [0, 1])
    nats, grads = jax.value_and_grad(lambda m: Trajectory(span=1).loss(m, pair)[0])(student)
    assert float(nats) == pytest.approx(0.322662, abs=1e-5)
    assert not grads.probs[0].any() and grads.probs[2].all()


@pytest.mark.parametrize(("label", "nats"), [(0, 0.670580), (1, 1.609438)])
def test_certainty_is_forced_only_where_the_argmax_is_right(label, nats):
    student = ByToken(jnp.full((3, 2, 2), jnp.array([0.8, 0.2])))
    pair = one_pair(label, [1, 0], [0, 0])._replace(q=logs(*[np.eye(2)[label]] * 2))
    total, _ = Trajectory(certainty=2.0).loss(student, pair)
    assert float(total) == pytest.approx(nats, abs=1e-5)


def test_the_loss_on_real_rows_is_added_as_a_mean():
    batch, context = Batch.of(np.ones((4, 6), int), np.array([0, 1, 2, 5])), Context(TOY)
    parts = Progressive(rounds=ROUNDS), Masked()
    both = WithData(objective=parts[0], ordinary=parts[1], weight=0.1)
    noised = both.corrupt(KEY, batch, context)
    own, real = (
        np.divide(*part.loss(TOY, each)) for part, each in zip(parts, noised, strict=False)
    )
    np.testing.assert_allclose(np.divide(*both.loss(TOY, noised)), own + 0.1 * real, rtol=1e-5)


@pytest.mark.parametrize("objective", [Progressive(rounds=ROUNDS), Trajectory(span=2, certainty=1)])
def test_no_targets_cost_nothing(objective):
    rollouts = written_in([-1] * 6)
    noised = objective.corrupt(KEY, rollouts, Context(TOY))
    loss, grads = jax.value_and_grad(lambda model: objective.loss(model, noised)[0])(TOY)
    assert loss == optax.tree.norm(grads) == 0


@pytest.mark.slow
def test_a_block_student_has_a_consistency_term():
    student, batch = tiny("block"), Batch.of(np.zeros((2, 12), int))
    rollouts = rollouts_of(tiny("full"), batch, InBlocks(span=4))
    losses = []
    for weight in (0.0, 1.0):
        objective = Trajectory(span=4, in_blocks=True, consistency=weight)
        pair = objective.pair(rollouts, jnp.array([1, 2]), tiny("full"))
        losses.append(jax.jit(objective.loss)(student, pair)[0])
    assert losses[1] > losses[0] + 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeLogits(Wrapper):
    """Hides a model's hidden states, so that its logits are made whole, and stored."""

    def __call__(self, query, last):
        return self.denoiser(query, last)


POST_TRAINING = {
    "ancestral": Progressive(rounds=ROUNDS, teacher_steps=3),
    "along": Progressive(rounds=ROUNDS, divergence="forward"),
    "to_the_end": Progressive(rounds=ROUNDS, teacher_steps=0),
    "trajectory": Trajectory(span=3, certainty=1.0),
    "grpo": Grpo(),
}


def loss_and_gradient(name, wrap=lambda model: model, rules=()):
    """From rollouts to gradient, with 3 rows of 11 positions in chunks of 4, and a banned token."""
    objective = POST_TRAINING[name]
    config = dataclasses.replace(tiny("full").config, logits_at_once=3 * 4 * 6)
    batch = Batch.of(np.tile(np.random.default_rng(0).integers(0, 4, 11), (3, 1)), 2)
    sampler = Sampler.of(Confidence(), *rules, steps=4, temperature=1.0)

    def function(params, frozen):
        teacher, student = (wrap(with_params(config, x)) for x in (frozen, params))
        examples, shared = batch, (Stops.build(6), jnp.arange(6) == 1)
        if name != "ancestral":
            examples = roll_out(teacher, sampler, batch, KEY, *shared, predictions=name != "grpo")
            examples = examples._replace(advantage=jnp.array([[1.0], [-0.25], [-0.75]]))
        noised = objective.corrupt(KEY, examples, Context(teacher, student))
        loss = jax.value_and_grad(lambda p: objective.loss(wrap(with_params(config, p)), noised)[0])
        return loss(params)

    return jax.jit(function), [params_of(tiny("full", seed)) for seed in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rules"), [*((name, []) for name in POST_TRAINING), ("along", [Tiebreak()])]
)
def test_hidden_states_and_chunks_give_the_loss_and_gradient_of_whole_logits(name, rules):
    chunked, weights = loss_and_gradient(name, rules=rules)
    whole, _ = loss_and_gradient(name, WholeLogits, rules)
    found, expected = chunked(*weights), whole(*weights)
    assert optax.tree.norm(expected[1]) > 0.1
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", POST_TRAINING)
def test_post_training_never_has_all_the_logits(name, monkeypatch):
    monkeypatch.setattr("mdlm.sampling.chunks.LOGITS_AT_ONCE", 1)  # The sampler's: a row at a time.

    def has_them(*wrap):
        function, weights = loss_and_gradient(name, *wrap)
        return bool(re.search(r"f32\[(3,11|33),6\]", str(function.trace(*weights).jaxpr)))

    assert has_them(WholeLogits) and not has_them()
