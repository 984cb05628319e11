"""Random `--samplers` lists are refused in one line, or give entries that read back the same."""

import pytest
from fuzzing import fuzz, mutated
from models import around, tiny

from mdlm import InputError
from mdlm.eval.entries import parse_entries
from mdlm.sampling import Sampler, rules

VALUES = ["0", "1", "4", "0.9", "-1", "true", "none", "nan", "1e999", "dual", "", "[1]", "1j", "{}"]
VALUES += ["9" * 5000, "0x" + "f" * 5000, "-" * 9000 + "1", "(" * 300, "1+" * 4000 + "1", "'\\d'"]
SYNTAX = [*",@=/:+. \n\0\ud800é", ".py", ":published", "@steps=1/2/3" * 30, "+asrd" * 2000]


def sampler_list(rng):
    def entry():
        stack = [rng.choice(sorted(rules.names())) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
        parts = [rules.named(name)() for name in stack]
        variants = [rng.choice(["", *part.presets]) for part in parts]
        spec = "+".join(f"{name}:{x}".rstrip(":") for name, x in zip(stack, variants, strict=True))
        fields = [*sorted(Sampler.setting_names(parts)), "rules", "drafter", "name"]
        for field in rng.sample(fields, rng.choice([0, 1, 1, 2, 6])):
            values = rng.choices(rng.choice([VALUES[:3], VALUES]), k=rng.choice([1, 1, 2, 9]))
            spec += f"@{field}={'/'.join(values)}"
        return spec

    text = ",".join(entry() for _ in range(rng.choice([1, 1, 2])))
    return mutated(rng, text, SYNTAX) if rng.random() < 0.5 else text


def test_sampler_lists():
    model = around(tiny("hybrid"))

    def check(text):
        last = parse_entries(text, model, {})[-1]
        (again,) = parse_entries(last.name, model, {})
        assert repr(again.sampler) == repr(last.sampler)

    assert fuzz(sampler_list, check, cases=100).keys() == {"accepted", "refused"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("confidence" + "@steps=1/2" * 64, "more than 1000 combinations; sweep fewer"),
        ("less," * 1000 + "less", "more than 1000 combinations"),
        ("less," * 5000, "more than 20000 characters"),
    ],
    ids=["product", "sum", "length"],
)
def test_a_list_that_is_too_large_is_refused_before_any_sampler_is_built(text, message):
    with pytest.raises(InputError, match=message):
        parse_entries(text, around(tiny("full")), {})
