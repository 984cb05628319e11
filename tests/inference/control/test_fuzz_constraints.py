"""Random regexes and schemas are refused, or admit only what `re` and `jsonschema` accept."""

import functools
import itertools
import json
import re
import warnings

import jsonschema
from fuzzing import fuzz, mutated
from patterns import walks

from mdlm.inference.control.automata import byte_automaton
from mdlm.inference.control.json_strings import FORMATS
from mdlm.inference.control.schemas import schema_pattern

ATOMS = [*"aab.é🙂", r"\d", r"\w", r"\W", r"\S", "[ab]", "[^a]", r"[^\W\d]", "[Z-é]", "", r"\n"]
REPEATS = [
    *"*+?" * 4,
    "*?",
    "{2}",
    "{,3}",
    "{2,}",
    "{0}",
    "{1,3}",
    "{40}",
    "{0,900}",
    "{1000000000}",
]
SYNTAX = [*"()[]{}|\\^$*-,\n\0\ud800", "(?i)", "(?a)", "(?u)", "(?L)", "(?x)", "(?=", r"\1", r"\N{"]
SYNTAX += ["(" * 400, "{" + "9" * 5000 + "}", r"\U00110000", "(?P<a>", "(?(1)", "[[:alpha:]]"]
TEXTS = ["".join(x) for size in range(4) for x in itertools.product("abé1\n", repeat=size)]


def regex(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(ATOMS)
    parts = [regex(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    group = rng.choice(["(", "(?:", "(?:", "(?i:", "(?s:"]) + rng.choice(["", "|"]).join(parts)
    return f"{group}){rng.choice(REPEATS) * rng.randint(0, 1)}"


def check_regex(pattern):
    automaton = moves, accepts = byte_automaton(pattern)
    if len(re.findall("[*+{]", pattern)) < 4 and not re.search(r"\d\d", pattern):  # `re` is quick.
        with warnings.catch_warnings(action="ignore"):
            matches = re.compile(pattern).fullmatch
        for text in [*TEXTS, *(x for x in walks(automaton, 5, wander=6) if len(x) < 10)]:
            state = functools.reduce(moves.item, text.encode(), 1)
            assert accepts[state] == bool(matches(text)), text


def test_regexes():
    def make(rng):
        return mutated(rng, regex(rng), SYNTAX) if rng.random() < 0.5 else regex(rng)

    assert fuzz(make, check_regex, cases=30).keys() == {"accepted", "refused"}


NUMBERS = [0, 1, -1, 3, 7, 100, 0.5, -2.25, 0.1, 0.3, 1e-7, 2**53 + 1, 1e22, -1e23, 1e308, 5e-324]
COUNTS = [0, 0, 1, 1, 2, 2, 3, 3, 2.0, 5, 300, 10**9]
VALUES = [None, True, 0, 1, 1.0, -0.0, 2.5, "", "a", 'é"\n', "\ud800", [], [1], {"a": 1}, 10**400]
PATTERNS = ["^a", r"^\d{2}$", r"\W", "^[a-c]+$", "b$|^é", r"^\S\s?$", "(", r"^\D*$", "^.{2,4}$"]
NAMES = ["a", "b", "kind", 'é"', "", "$ref", "type"]


def schema(rng, depth=3):
    def inner():
        return schema(rng, depth - 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def pick(*choices):
        return lambda: rng.choice(choices)

    def counts(name):
        return dict.fromkeys([f"min{name}", f"max{name}"], pick(*COUNTS))

    names = rng.sample(NAMES, rng.randint(0, 3))
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    numeric = dict.fromkeys(bounds, pick(*NUMBERS))
    numeric["multipleOf"] = pick(2, 7, 3.0, 0.5, 0.1, 0.01, 0.3, 1e-9, 1000, 1e30)
    keywords = {
        "integer": numeric,
        "number": numeric,
        "string": counts("Length") | {"pattern": pick(*PATTERNS), "format": pick(*FORMATS)},
        "boolean": {},
        "enum": {"enum": lambda: rng.sample(VALUES, 3), "const": pick(*VALUES)},
        "$ref": {"$ref": pick(*["#/$defs/a"] * 6, "#", "#/type/0", "#/$defs")},
    }
    if depth:
        keywords |= {key: {key: several} for key in ("anyOf", "oneOf", "allOf")}
        keywords["array"] = counts("Items") | {"items": inner, "prefixItems": several}
        keywords["array"]["uniqueItems"] = pick(True)
        keywords["object"] = counts("Properties") | {
            "properties": lambda: {name: inner() for name in names},
            "required": lambda: names[:1],
            "additionalProperties": inner,
            "propertyNames": pick({"maxLength": 2}, {"enum": NAMES}, {"pattern": "^a"}, False),
            "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
        }
    node = {}
    for kind in rng.choices([*keywords, *["array", "object"] * depth], k=rng.choice([1, 1, 1, 2])):
        typed = kind in ("integer", "number", "string", "boolean", "array", "object")
        node |= {"type": kind} if typed and rng.random() < 0.9 else {}
        share = 0.35 if typed else 0.8
        node |= {key: make() for key, make in keywords[kind].items() if rng.random() < share}
    if rng.random() < 0.03:
        node[rng.choice([*node, "$id", "not", "$defs"])] = rng.choice(VALUES)
    return node if rng.random() < 0.97 else rng.random() < 0.5


def check_schema(root):
    automaton = byte_automaton(schema_pattern(root))
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    validator = jsonschema.Draft202012Validator(root, format_checker=checker)
    for text in walks(automaton, 10, wander=60):
        assert validator.is_valid(json.loads(text)), text


def test_schemas():
    def make(rng):
        return {"allOf": [schema(rng)], "$defs": {"a": schema(rng, 1)}}

    assert fuzz(make, check_schema, cases=30).keys() == {"accepted", "refused"}
