"""Patterns and schemas as automata, against `re` and `jsonschema`."""

import itertools
import json
import random
import re

import jsonschema
import numpy as np
import pytest
from patterns import PATTERNS, SCHEMAS

import mdlm
from mdlm import InputError
from mdlm.inference.control import automata
from mdlm.inference.control.automata import byte_automaton, token_automaton
from mdlm.inference.control.schemas import schema_pattern

TRICKY = [
    *(
        "a|ab",
        "a+?",
        "",
        "a*",
        "^a|b$",
        "(?i)[a-c]k",
        r"\w\W",
        r"[^\d]\s?",
        "a{,2}é",
        "(?s:.).",
        "!+",
    ),
    *(r"(?a)\w+", r"(?x) a \  b # note", r"[a\]!]{2}", "(a|)(b|)*", r"\Aa\Z"),
]
LETTERS = "abK\u212aé\u0301٣ \n!]_"  # With the Kelvin sign, a combining mark and an Arabic digit.


@pytest.mark.parametrize("pattern", TRICKY)
def test_an_automaton_accepts_what_re_does(pattern):
    automaton, matches = byte_automaton(pattern), 0
    for size in range(4):
        for text in map("".join, itertools.product(LETTERS, repeat=size)):
            matches += (expected := bool(re.fullmatch(pattern, text)))
            assert automaton.matches(text.encode()) == expected, text
    assert matches


@pytest.mark.parametrize("pattern", ["^a", "b$", "ab|^K$", "(^a|b)K", "^", "", "(?i:k)$|^(a)"])
def test_a_schemas_pattern_searches(pattern):
    automaton = byte_automaton(schema_pattern({"type": "string", "pattern": pattern}))
    for text in map("".join, itertools.product(["a", "b", "K", ""], repeat=3)):
        assert automaton.matches(f'"{text}"'.encode()) == bool(re.search(pattern, text)), text


def test_a_match_that_can_begin_within_another_is_no_harder():
    assert len(byte_automaton("A[A-Za-z ]{0,40}[.]").moves) == 44


def walks(automaton, count):
    """Random accepted texts."""
    rng, (moves, accepts) = random.Random(0), automaton
    for _ in range(count):
        state, text = 1, b""
        while not accepts[state] or (moves[state].any() and rng.random() < 0.8):
            onward = rng.choice(sorted({*moves[state].tolist()} - {0}))
            text, state = text + bytes([rng.choice(np.flatnonzero(moves[state] == onward))]), onward
        yield text.decode()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_whatever_a_pattern_admits_matches(pattern):
    assert all(re.fullmatch(pattern, text) for text in walks(byte_automaton(pattern), 50))


@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_schema_admits_is_valid(name):
    texts = {*walks(byte_automaton(schema_pattern(SCHEMAS[name])), 100)}
    assert len(texts) > 1
    assert all(map(jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid, map(json.loads, texts)))


@pytest.mark.slow
def test_tokens_of_a_class_act_as_their_bytes_do(pretrained):
    tokenizer, pattern = mdlm.load(pretrained("gpt2")).tokenizer, "( the| é[a-z]{2})+€?"
    pieces = [*map(tokenizer.piece, range(tokenizer.size))]
    text = "the é€ \n\0 fox"
    assert b"".join(pieces[i] for i in tokenizer.encode(text)) == text.encode()
    (moves, _), classes, _ = token_automaton(pattern, tokenizer, ())
    by_byte = byte_automaton(pattern).moves
    assert moves.shape[1] < 30 < tokenizer.size
    for state, token in itertools.product(range(len(by_byte)), range(tokenizer.size)):
        expected = state
        for byte in pieces[token]:
            expected = by_byte[expected, byte]
        assert moves[state, classes[token]] == expected


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("(a", "no regular expression"),
        (r"(a)\1", "back-reference"),
        ("a(?=b)", "look-ahead"),
        (r"a\b", r"\\b"),
        ("a^b", "not at an end"),
        ("a*+", "possessive"),
        (r"[^\s\S]", "cannot be written"),
        ("(a|b)*a(a|b){12}", "more than 4096 states"),
        ("[ab]*a[ab]{40}", "takes over 2 s"),
    ],
)
def test_a_pattern_is_refused_by_name(pattern, message, monkeypatch):
    monkeypatch.setattr(automata, "MOST_SECONDS", 2 if "40" in pattern else 10)
    with pytest.raises(InputError, match=message):
        byte_automaton(pattern)


NULL = {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "number", "minimum": 0}, "`minimum` on a number"),
        ({"type": "integer", "minimum": 0}, "`minimum` and `maximum` must both"),
        ({"type": "integer", "multipleOf": 2}, "`multipleOf`"),
        ({"type": "array", "items": NULL, "uniqueItems": True}, "`uniqueItems`"),
        ({"type": "object", "properties": {"a": {"not": NULL}}}, "#/properties/a: `not`"),
        ({"oneOf": [NULL]}, "`oneOf`"),
        ({"allOf": [NULL]}, "`allOf`"),
        ({"anyOf": [NULL], "type": "string"}, "`type` beside anyOf"),
        ({"type": "string", "format": "date"}, "`format`"),
        ({"type": "string", "pattern": "a", "maxLength": 3}, "`pattern` beside a length"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "`minLength` is above"),
        ({"type": "array"}, "#/items: a value of any type"),
        ({"type": "object"}, "any keys"),
        ({"type": "object", "properties": {"a": NULL}, "required": ["b"]}, "`required` 'b'"),
        ({"type": "array", "items": {"$ref": "#"}}, "recursive"),
        ({"$ref": "other.json"}, "not in the file"),
        ({"type": "string", "enum": [1]}, "no value is valid"),
        ({"type": "text"}, r"\$.type"),
    ],
)
def test_a_schema_feature_is_refused_by_name(schema, message):
    with pytest.raises(InputError, match=message):
        schema_pattern(schema)
