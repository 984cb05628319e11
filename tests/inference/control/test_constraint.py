"""The dynamic programme against brute force, and generations against `re` and `jsonschema`."""

import collections
import datetime
import functools
import itertools
import json
import re

import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest
from commands import json_lines
from models import around, tiny
from patterns import PATTERNS, SCHEMAS
from scipy import stats
from toys import Fixed

import mdlm
from mdlm.cli import sample
from mdlm.sampling import Rule


def mass(probs, text):
    """`$` is EOS."""
    return np.prod([row["ab$".index(char)] for row, char in zip(probs, text, strict=True)])


def matches(pattern, length):
    rows = map("".join, itertools.product("ab$", repeat=length))
    return [row for row in rows if re.fullmatch(rf"(?:{pattern})\$*", row)]


EVEN = "a*(ba*ba*)*"


def test_the_worked_example():
    model = around(Fixed.of([[0.6, 0.4, 0], [0.3, 0.7, 0], [0.8, 0.2, 0]]), "ab")
    assert model.generate("", max_tokens=3, steps=1)[0].text == "aba"
    assert model.generate("", max_tokens=3, steps=1, regex=EVEN)[0].text == "bba"


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [EVEN, "ab|(ba)+b?", "[ab]?[ab]a"])
def test_the_argmax_is_brute_forces(pattern):
    for seed in range(12):
        probs = np.random.default_rng(seed).dirichlet([0.7] * 3, 5)
        best = max(matches(pattern, 5), key=lambda row, probs=probs: mass(probs, row))
        for steps in (1, 5):
            (result,) = around(Fixed.of(probs), "ab").generate(
                "", max_tokens=5, steps=steps, regex=pattern
            )
            assert result.text == best.rstrip("$")


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_draws_follow_the_product_given_a_match(temperature):
    probs, rows = np.random.default_rng(0).dirichlet([4] * 3, 4), matches(EVEN, 4)
    options = {"max_tokens": 4, "steps": 1, "temperature": temperature, "batch_size": 4000}
    results = around(Fixed.of(probs), "ab").generate([""] * 4000, regex=EVEN, **options)
    counts = collections.Counter(result.text.ljust(4, "$") for result in results)
    expected = np.array([mass(probs, row) for row in rows]) ** (1 / temperature)
    assert (
        stats.chisquare([counts[row] for row in rows], 4000 * expected / expected.sum()).pvalue
        > 0.01
    )


def test_gaps_are_filled_so_that_the_whole_matches():
    probs = np.random.default_rng(1).dirichlet([1] * 3, 6)
    rows = [row for row in matches(EVEN, 6) if re.fullmatch("[ab]b[ab]{3}a", row)]
    (result,) = around(Fixed.of(probs), "ab").generate("<mask>b<mask:3>a", infill=True, regex=EVEN)
    assert result.text == max(rows, key=lambda row: mass(probs, row))


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "sampler", "settings"),
    [
        ("full", "threshold", {"threshold": 0.0, "block_size": 3}),
        ("full", "threshold", {"steps": 2}),
        ("block", "less+asrd", {"verify_threshold": 0.5}),
        pytest.param("full", "remdm", {"steps": 12, "eta": 0.5}, marks=slow),
        pytest.param("full", "wino", {"threshold": 0.2}, marks=slow),
        pytest.param("full", "confidence", {"cache": "dual", "block_size": 4}, marks=slow),
        pytest.param("reflect", "reflect", {"guidance_scale": 1.0}, marks=slow),
        pytest.param("hybrid", "ancestral", {"cache": "off", "top_k": 2}, marks=slow),
    ],
)
def test_any_sampler_that_commits_and_remasks_matches(kind, sampler, settings):
    pattern, prompts = "(ab|cd){2,4}a?dd|b{11}c", ["a" * (n % 7) for n in range(16)]
    for temperature in (0.0, 1.0):
        options = {"max_tokens": 13, "temperature": temperature, "regex": pattern, "ban": ()}
        results = around(tiny(kind)).generate(prompts, sampler, **options, **settings)
        assert all(re.fullmatch(pattern, result.text) for result in results)
    assert len({result.text for result in results}) > 3


def test_a_subword_gap_keeps_the_space_before_it(pretrained):
    model, pattern = mdlm.load(pretrained("modernbert")), "the [a-zé]{2,9} fox"
    results = model.generate(["the <mask:3> fox"] * 8, infill=True, regex=pattern, temperature=2.0)
    assert all(re.fullmatch(pattern, result.text) for result in results)


@slow
def test_1000_outputs_are_valid(text_run, pretrained):
    """A trained byte model, and a byte-level BPE one with random weights."""
    models, valid, free = [mdlm.load(text_run), mdlm.load(pretrained("modernbert"))], [], []
    models[0].config.data.length = 80  # Longer than it was trained on, as these schemas are.
    prompts = ["the quick brown"[:n] + "abc"[n % 3] * (n // 16) for n in range(25)]
    options = {"max_tokens": 60, "steps": 3}

    def holds(control, text):
        if "regex" in control:
            return bool(re.fullmatch(control["regex"], text))
        try:
            return jsonschema.Draft202012Validator(control["json_schema"]).is_valid(
                json.loads(text)
            )
        except ValueError:
            return False

    controls = [{"regex": x} for x in PATTERNS] + [{"json_schema": x} for x in SCHEMAS.values()]
    for (i, model), temperature in itertools.product(enumerate(models), (0.0, 1.0)):
        generate = functools.partial(
            model.generate, prompts, "confidence", temperature=temperature, **options
        )
        unconstrained = generate()
        for control in controls[i::2]:
            valid += [holds(control, result.text) for result in generate(**control)]
            free += [holds(control, result.text) for result in unconstrained]
    print(f"{sum(valid)} of {len(valid)} are valid, and {sum(free)} without the constraint")
    assert len(valid) == sum(valid) == 1000 and sum(free) < 100


def test_each_prompt_can_have_its_own_schema(text_run):
    schemas = [{"type": "integer", "minimum": 990}, {"type": "string", "format": "date"}]
    number, day = mdlm.load(text_run).generate(["a", "b"], json_schema=schemas, max_tokens=12)
    assert json.loads(number.text) >= 990 and datetime.date.fromisoformat(json.loads(day.text))


def test_the_command_takes_a_schema_file(text_run, tmp_path):
    (tmp_path / "schema.json").write_text("\ufeff" + json.dumps(SCHEMAS["optional"]))
    flags = [f"--checkpoint={text_run}", f"--json_schema={tmp_path}/schema.json", "--max_tokens=24"]
    sample.main([*flags, "--num_samples=2", f"--output={tmp_path}/out.jsonl"])
    for line in json_lines(tmp_path / "out.jsonl"):
        jsonschema.validate(json.loads(line["text"]), SCHEMAS["optional"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--regex=a{9}", "--max_tokens=8"], "in 8 tokens matches the pattern; raise max_tokens"),
        (["--regex=a+", "--ban=a"], "banned tokens"),
        (["--regex=a+", "--infill=b<mask>"], "no filling of 'b<mask>'"),
        (["--regex=a+", "--infill=b<mask:?>"], "no length of a gap"),
        (["--regex=a+", "--stop=b"], "stop string"),
        (["--regex=a+", "--config=revise"], "revise chooses tokens of its own"),
        (["--regex=a+", "--config=tiebreak"], "tiebreak chooses tokens of its own"),
        (["--regex=a+", "--config=revise", "--revise", "--prompt=b"], "a draft"),
        (["--regex=a+", "--infill=a<mask>", "--config.cache=dual"], "between gaps"),
        (["--json_schema=gone.json"], "cannot read gone.json"),
        (["--json_schema=README.md"], "is not JSON"),
        (["--negative_prompt=a"], "set guidance_scale"),
        (["--guidance_scale=nan"], "not finite"),
        (["--ban=ab"], "'ab' is 2 tokens"),
        (["--logit_bias=a"], "TOKEN=NUMBER"),
        (["--logit_bias_id=999=1"], "no token"),
        (["--classifier=math:sqrt"], "the classifier failed"),
        (["--max_gap=3"], "<mask:?>"),
        (["--infill=a<mask:?>", "--max_gap=48"], "too long"),
        (["--infill=a<mask:?>", "--config=edit"], "text:edit"),
    ],
)
def test_what_cannot_work_is_refused_before_decoding(text_run, refused, compiles, flags, message):
    assert message in refused(sample.main, f"--checkpoint={text_run}", *flags)
    assert not [name for name in compiles if re.search("decode|advance", name)]


@pytest.mark.parametrize(("kind", "sampler"), [("uniform", "uniform"), ("edit", "edit")])
def test_a_sampler_that_cannot_follow_a_path_is_refused(kind, sampler):
    with pytest.raises(mdlm.InputError, match=r"a loop of its own|tokens of its own"):
        around(tiny(kind)).generate("a", sampler, regex="a+")


def test_a_rule_that_breaks_the_match_unannounced_is_an_error():
    class Vandal(Rule):
        def revise(self, state, row, prediction, committed, answer):
            return jnp.ones_like(row.tokens), state

    with pytest.raises(mdlm.InputError, match="does not match"):
        around(Fixed.writing([0] * 4, size=3), "ab").generate(
            "", ["confidence", Vandal()], max_tokens=4, regex="a+"
        )


def test_speculative_decoding_under_a_regex_writes_the_valid_tokens_of_ar():
    model, pattern = around(tiny("hybrid")), "(ab|c)+d[ab]?"
    options = {"regex": pattern, "max_tokens": 9, "temperature": 1.5}
    plain, drafted = (model.generate(["a", ""] * 8, x, **options) for x in ("ar", "speculative"))
    texts = [result.text for result in plain]
    assert texts == [result.text for result in drafted] and len(set(texts)) > 4
    assert all(re.fullmatch(pattern, text) for text in texts)
