"""Speculative decoding with a drafter or by n-gram lookup, and the drafter's loss."""

import collections
import itertools

import drafters
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import EOS, MASK, dense_logits, run_of, tiny
from scipy import stats
from scipy.special import softmax

from mdlm.data.rows import Batch
from mdlm.inference.language_model import LanguageModel
from mdlm.model.params import params_of
from mdlm.objectives.drafting import Drafting, Leads
from mdlm.sampling.ngrams import longest_match

VOCABULARY = 0, 2, EOS
FIELDS = {"objective__name": "drafter", "drafter__layers": 2, "drafter__slots": 3}
FIELDS |= {"drafter__vocabulary": VOCABULARY, "drafter__markov_rank": 4, "drafter__features": (1,)}
PROMPTS = ["abcab", "d", "", "ccccccc", "badcab", "ab", "dadada"]


@pytest.fixture(scope="module")
def model():
    run = run_of("ar", **FIELDS)
    return LanguageModel(tiny("ar", **FIELDS), run.tokenizer, run.config)


def test_lookup_finds_the_latest_longest_match():
    rng = np.random.default_rng(0)
    rows = np.vstack([rng.integers(0, size, (20, 24)) for size in (1, 2, 5)])
    found = jax.vmap(jax.vmap(longest_match, (None, 0)), (0, None))(rows, jnp.arange(1, 25))
    for row, tokens, lengths in zip(rows.tolist(), *jax.device_get(found), strict=True):
        for end, token, length in zip(range(1, 25), tokens, lengths, strict=True):
            assert drafters.lookup(row[:end]) == (token if length else None, length)


@pytest.mark.parametrize("sampler", ["speculative", "lookup"])
def test_drafts_save_passes_and_change_no_token(model, sampler):
    """The rows are refilled, stop early, and outgrow the window of 12."""
    options = {"max_tokens": 20, "stop": "dcb", "batch_size": 4, "ban": [EOS]}
    for temperature in (0.0, 1.0):
        plain = model.generate(PROMPTS, "ar", temperature=temperature, **options)
        drafted = model.generate(PROMPTS, sampler, temperature=temperature, **options)
        assert [x.token_ids for x in drafted] == [x.token_ids for x in plain]
        assert sum(x.passes for x in drafted) < sum(x.passes for x in plain)
        assert max(x.tokens for x in plain) > 12


def test_a_short_draft_streams_the_same_text_under_guidance(model):
    options = {"max_tokens": 12, "guidance_scale": 0.5, "ban": [EOS]}
    pieces = model.stream("abcab", "speculative", draft_length=2, **options)
    assert "".join(pieces) == model.generate("abcab", "ar", **options)[0].text


def target_probs(model, tokens):
    logits = dense_logits(model.denoiser, np.array(tokens), np.array(tokens))[1]
    return softmax(np.where(np.arange(MASK + 1) == MASK, -np.inf, logits), -1)


def test_samples_follow_the_targets_distribution(model):
    prompt, count, expected = [0, 1, 0], 4000, collections.Counter()
    for answer in itertools.product(range(MASK), repeat=3):
        probs = target_probs(model, [*prompt, *answer])[np.arange(2, 5), answer]
        expected[answer[: (*answer, EOS).index(EOS) + 1]] += probs.prod() * count
    options = {"temperature": 1.0, "max_tokens": 3, "batch_size": count}
    results = model.generate([prompt] * count, "speculative", **options)
    seen = collections.Counter(x.token_ids for x in results)
    assert {x.passes for x in results if x.tokens == 3} == {2, 3}  # Drafts are kept and refused.
    cells = np.array([(seen[answer], mean) for answer, mean in expected.items()])
    rare = cells[:, 1] < 5
    cells = np.vstack([cells[~rare], cells[rare].sum(axis=0)])
    assert len(cells) > 10 and stats.chisquare(*cells.T).pvalue > 0.001


def drafted_probs(model, tokens, lead):
    """The distribution of each draft after `lead`, given the row's own earlier tokens."""
    params = {k: np.asarray(x, np.float64) for k, x in params_of(model.denoiser).items()}
    w = {k.removeprefix("drafter."): x for k, x in params.items() if k.startswith("drafter.")}
    table, before = params["embedding"], Batch.of(np.array([tokens]))
    features = model.denoiser.encode_deferred(before.query(before.tokens))[0].hidden[0, :lead]
    inputs = w["slots"] + np.outer(np.arange(3) == 0, table[tokens[lead]])
    states = drafters.block_states(
        w, np.asarray(features), (table[tokens[lead]], inputs), 1e4, True
    )
    for k, h in enumerate(states[: len(tokens) - lead - 1]):
        earlier, logits = tokens[: lead + k + 1], np.full(MASK + 1, -np.inf)
        code = w["markov_in"][(*VOCABULARY, earlier[-1]).index(earlier[-1])]
        logits[[*VOCABULARY]] = h @ w["head.kernel"] + code @ w["markov_out.kernel"]
        token, length = drafters.lookup(earlier)
        if length:
            outside = token not in VOCABULARY
            bonus = length + (h @ w["bonus.kernel"])[length - 1 + 8 * outside]
            logits[token] = bonus + (h @ table[token] if outside else logits[token])
        yield softmax(logits)


def test_the_loss_is_dsparks(model):
    tokens, first, count = [0, 1, 2, 0, 1, 3, 0, 1, 2, 4], 3, 5
    teacher, total, weight = target_probs(model, tokens), 0, 0
    for lead in range(first, first + count):
        for k, q in enumerate(drafted_probs(model, tokens[: first + count + 1], lead)):
            true, distance = tokens[lead + k + 1], np.abs(q - teacher[lead + k]).sum()
            total += np.exp(-k / 4) * (0.9 * distance - 0.1 * np.log(q[true] or 1))
            weight += np.exp(-k / 4)
    leads = Leads(Batch.of(np.array([[*tokens, -1, -1]]), 2), jnp.array([first]))
    found = jax.jit(Drafting(leads=count).loss)(model.denoiser, leads)
    np.testing.assert_allclose(found, (total, weight), rtol=1e-4)


def test_the_leads_stay_in_the_answer_and_reach_both_its_ends():
    rows = Batch.of(np.array([[1] * 20 + [-1] * 4] * 200), 6)
    first = Drafting(leads=5).corrupt(jax.random.key(0), rows).first
    assert {*first.tolist()} == {*range(6, 15)}
    assert (Drafting(leads=64).corrupt(jax.random.key(0), rows).first == 6).all()


def test_a_draft_does_not_see_an_earlier_document():
    def loss(first_document):
        rows = Batch.of(np.array([[*first_document, 0, 2, 1, 0, 2, 1, 3, 4]]), 4)
        rows = rows._replace(documents=np.array([[0] * 4 + [1] * 8]))
        return jax.jit(Drafting().loss)(other, Leads(rows, jnp.array([2])))

    other = tiny("ar", **FIELDS, drafter__lookup=False)
    np.testing.assert_allclose(loss([0, 1, 1, 4]), loss([3, 2, 0, 4]), rtol=1e-5)
