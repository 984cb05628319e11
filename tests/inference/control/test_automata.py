"""Patterns as automata, against `re`."""

import functools
import itertools
import re

import pytest
from patterns import PATTERNS, walks

import mdlm
from mdlm import InputError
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


@pytest.mark.parametrize("pattern", [r"\w", r"(?i)[^k-s\d]", "(?i)[ßǅσ𐐀]", r"(?ai)[k\W]", "."])
def test_a_set_has_the_code_points_that_re_gives_it(pattern):
    (moves, accepts), matches = byte_automaton(pattern), re.compile(pattern).fullmatch
    points = [*range(0x2200), *range(0x10400, 0x10450), *range(0xE000, 0x110000, 257), 0x10FFFF]
    for char in map(chr, points):
        assert accepts[functools.reduce(moves.item, char.encode(), 1)] == bool(matches(char)), char


def test_a_match_that_can_begin_within_another_is_no_harder():
    assert len(byte_automaton("A[A-Za-z ]{0,40}[.]").moves) == 44


@pytest.mark.parametrize("pattern", PATTERNS)
def test_whatever_a_pattern_admits_matches(pattern):
    assert all(re.fullmatch(pattern, text) for text in walks(byte_automaton(pattern), 50))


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
        ("[ab]*a[ab]{40}", "more than 4096 states"),
        (r"\w{20}", r"more than 4096 states; .* for \\d and \\w"),
        ("a{1000000000}", "more than 100000 parts; shorten its counted repeats"),
        ("((a{100}){100}){100}", "more than 100000 parts"),
        ("(a?){3000}", "steps to build"),
        pytest.param("a" * 50_001, "more than 50000 characters", id="long"),
        pytest.param("(" * 2000 + ")" * 2000, "nested too deeply", id="deep"),
    ],
)
def test_a_pattern_is_refused_by_name(pattern, message):
    with pytest.raises(InputError, match=message):
        byte_automaton(pattern)
