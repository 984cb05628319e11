import jax
import jax.numpy as jnp
import numpy as np
import pytest
from chats import LAYOUTS, both_tokenizers, inner_tokenizer
from models import MASK, around, run_of, tiny
from toys import Fixed

from mdlm.data.rows import Batch
from mdlm.inference.control.request import Controls, PreparedControls
from mdlm.objectives.choose import make_objective
from mdlm.sampling import Query
from mdlm.sampling.guidance import Guidance


def test_the_worked_example():
    def toy(query, last):
        return jnp.where(query.tokens[:, :1, None] == 0, jnp.array([[[2.0, 0.0]]]), 1.0)

    toy.mask_id = 9
    guided = Guidance(scale=1.0, instead=np.array([[9, -1]])).wrap(toy)
    logits = guided(Query.of(jnp.array([[0, 9]]), jnp.ones((1, 2), bool)), 1)
    np.testing.assert_allclose(jax.nn.softmax(logits)[0, 0], [0.982014, 0.017986], atol=1e-6)


@pytest.mark.parametrize(
    ("prompt", "negative", "given", "other"),
    [
        ("abc", None, [0, 1, 2], [MASK] * 3),
        ("ab", "d", [0, 1], [MASK, 3]),
        ("a", "dc", [MASK, 0], [3, 2]),
    ],
)
def test_a_guided_pass_is_the_formulas(prompt, negative, given, other):
    model = tiny("full")
    tokens = jnp.array([[*given, *[MASK] * 6], [*other, *[MASK] * 6]])
    z_c, z_u = np.asarray(jax.jit(lambda q: model(q, 6))(Query.of(tokens, tokens >= 0)))
    expected = "".join("abcd"[i] for i in (z_u + 9 * (z_c - z_u))[:, :4].argmax(axis=1))
    options = {"max_tokens": 6, "steps": 1, "ban": [4], "negative_prompt": negative}
    (result,) = around(model).generate(prompt, guidance_scale=8.0, **options)
    assert (result.text, result.passes, result.positions) == (expected, 2, tokens.size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "samplers"),
    [
        ("block", [("confidence", {}), ("confidence", {"cache": "off"})]),
        ("hybrid", [("ar", {}), ("speculative", {})]),
    ],
)
def test_each_branch_has_its_own_cache(kind, samplers):
    def texts(sampler, **settings):
        results = around(tiny(kind)).generate(
            ["abcab", "dd"], sampler, max_tokens=14, ban=[4], **settings
        )
        return [result.text for result in results]

    cached, other = (texts(name, guidance_scale=3.0, **settings) for name, settings in samplers)
    assert cached == other != texts(samplers[0][0], guidance_scale=1e-9)


@pytest.mark.slow
def test_bans_and_biases():
    model = around(Fixed.of([[0.5, 0.3, 0.15, 0.05]] * 3), "abc")
    texts = [
        model.generate("", max_tokens=3, **controls)[0].text
        for controls in (
            {"ban": "a"},
            {"ban": ["a", 1]},
            {"logit_bias": {"c": 1.1}},
            {"logit_bias": {2: 1.3}},
        )
    ]
    assert texts == ["bbb", "ccc", "aaa", "ccc"]  # ln(0.5 / 0.15) is 1.2.
    results = around(tiny("ar")).generate(["", "a"], "ar", max_tokens=3, logit_bias={"d": 99})
    assert [result.text for result in results] == ["ddd"] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_token_is_named_by_exactly_its_text(layout):
    tokenizer, _ = both_tokenizers(inner_tokenizer(layout))
    for text in ("e", " the", "!", "\n", " ", "0", "."):
        prepared = PreparedControls(
            Controls(ban=text), tokenizer, np.zeros(tokenizer.size, bool), [1]
        )
        assert [*map(tokenizer.piece, np.flatnonzero(prepared.banned).tolist())] == [text.encode()]


def count_b(probs, vocabulary):
    nowhere = jnp.sqrt(probs[:, -1] ** 2).sum()  # Its gradient is NaN.
    return (probs @ jnp.array([token == "b" for token in vocabulary])).sum() + nowhere


def test_a_linear_reward_tilts_the_draws_exactly():
    model = around(Fixed.of([[0.8, 0.2, 0]] * 30), "ab")
    for scale in (0.0, 1.0, 3.0):
        options = {"classifier": count_b, "classifier_scale": scale, "temperature": 1.0}
        odds = 0.25 * np.exp(scale)
        text = "".join(x.text for x in model.generate([""] * 64, max_tokens=30, steps=1, **options))
        assert text.count("b") / len(text) == pytest.approx(odds / (1 + odds), abs=0.04)


@pytest.mark.slow
def test_a_classifier_sees_the_prompt_from_a_later_block():
    def echo(probs, vocabulary):
        return (probs[1:] @ probs[0]).sum()

    options = {"classifier": echo, "classifier_scale": 99.0, "max_tokens": 9}
    results = around(tiny("block")).generate(["c", "dab"], **options)
    assert [result.text for result in results] == ["c" * 9, "d" * 9]


@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_prompt_dropout_hides_whole_prompts_and_nothing_else(kind):
    run, batch = run_of(kind, objective__prompt_dropout=0.25), Batch.of(np.ones((400, 12), int), 5)
    objective = make_objective(run.config, run.tokenizer)
    noised = jax.jit(objective.corrupt)(jax.random.key(0), batch)
    hidden = np.asarray(noised[0].tokens) == MASK
    assert {*map(tuple, hidden)} == {(False,) * 12, (True,) * 5 + (False,) * 7}
    assert hidden[:, 0].mean() == pytest.approx(0.25, abs=0.06)
    few = jax.tree.map(lambda x: x[:8], noised)
    grads = jax.jit(jax.grad(lambda model: objective.loss(model, few)[0]))(tiny(kind))
    assert hidden[:8].any() and all(np.isfinite(x).all() for x in jax.tree.leaves(grads))
