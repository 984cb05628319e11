"""JSON schemas as automata, against `jsonschema` and pydantic."""

import datetime as dt
import enum
import ipaddress
import itertools
import json
import uuid
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from patterns import SCHEMAS, walks
from pydantic import BaseModel, Field

from mdlm import InputError
from mdlm.inference.control.automata import byte_automaton
from mdlm.inference.control.schemas import schema_pattern


def admits(schema, text):
    return byte_automaton(schema_pattern(schema)).matches(text.encode())


def valid_walks(schema, count=60):
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    assert {"date-time", "time", "uri"} <= checker.checkers.keys()
    validator = jsonschema.Draft202012Validator(schema, format_checker=checker)
    texts = {*walks(byte_automaton(schema_pattern(schema)), count)}
    assert len(texts) > 1
    assert not [text for text in texts if not validator.is_valid(json.loads(text))]
    return texts


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"


class Point(NamedTuple):
    x: float
    y: float


class Owner(BaseModel, extra="forbid"):
    name: str = Field(min_length=1, max_length=20, description="In full.")
    cat: Cat | None = None
    colour: Colour = Field(Colour.RED, description="Of the collar.")


class Article(BaseModel):
    title: str = Field(max_length=200)
    summary: str = Field(min_length=10, max_length=300)
    body: str = Field(max_length=800)
    tags: list[Annotated[str, Field(max_length=30)]] = Field(max_length=5)


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


# Each type, with a value that has to be possible.
TYPES = {
    "one-sided": (limited(int, ge=0), 10**20),
    "negative": (pydantic.NegativeInt, -1),
    "wide": (limited(int, gt=1899, lt=10**9), 1900),
    "probability": (limited(float, ge=0, le=1), 0.125),
    "positive": (pydantic.PositiveFloat, 0.001),
    "latitude": (limited(float, gt=-90.5, lt=90.5), -90.499),
    "multiple": (limited(int, multiple_of=15, ge=10), 1005),
    "halves": (limited(float, multiple_of=0.5, ge=0, le=5), 4.5),
    "cents": (limited(float, multiple_of=0.01, gt=0), 19.75),
    "decimal": (float | limited(str, json_schema_extra={"pattern": r"^(?!\.$)[\d.]+$"}), 1.25),
    "date": (dt.date, "2024-02-29"),
    "time": (dt.time, "23:59:59Z"),
    "date-time": (dt.datetime, "2000-02-29T08:30:00.25+05:30"),
    "duration": (dt.timedelta, "P3DT4H"),
    "uuid": (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
    "uuid4": (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    "email": (limited(str, json_schema_extra={"format": "email"}), "ada.l@mail.example.org"),
    "url": (pydantic.HttpUrl, "https://example.org/a/b.html"),
    "addresses": (ipaddress.IPv4Address | ipaddress.IPv6Address, "192.0.2.255"),
    "secret": (pydantic.SecretStr, "x"),
    "tuple": (tuple[int, str, bool], [1, "é", True]),
    "named tuple": (Point, [1.5, -2]),
    "open tuple": (tuple[int, ...], [1, 2, 3]),
    "dictionary": (dict[str, list[int]], {"a": [1], "b": []}),
    "enum keys": (dict[Colour, int], {"red": 1, "blue": 2}),
    "pattern keys": (dict[limited(str, pattern="^k[0-9]$"), bool], {"k1": True}),
    "two keys": (limited(dict[str, int], min_length=2, max_length=3), {"a": 1, "b": 1}),
    "anything": (dict[str, Any], {"a": None, "b": 1.5}),
    "tagged": (limited(Cat | Dog, discriminator="kind"), {"kind": "puppy"}),
    "nested": (list[Owner], [{"name": "Ann", "cat": {"lives": 3}}, {"name": "B", "cat": None}]),
    "enum set": (limited(set[Colour], min_length=2), ["red", "blue"]),
    "string set": (set[str], ["apple", "Pear", "日本"]),
    "integer set": (limited(frozenset[int], min_length=2, max_length=3), [10, 2, -5]),
    "long": (limited(str, max_length=400), "é" * 400),
    "longer": (limited(str, max_length=1000), "a" * 1000),
    "article": (Article, {"title": "é", "summary": "s" * 300, "body": "b" * 800, "tags": ["a"]}),
    "many": (limited(list[dt.date], max_length=1000), ["2020-01-01"] * 10),
    "word": (limited(str, pattern=r"^\w+$", min_length=3, max_length=200), "a_1" * 66),
}


@pytest.mark.parametrize("name", TYPES)
def test_a_pydantic_model_gets_only_valid_documents_and_an_ordinary_one(name):
    kind, value = TYPES[name]
    model = pydantic.create_model("Model", value=(kind, ...))
    assert admits(model.model_json_schema(), json.dumps({"value": value}, ensure_ascii=False))
    for text in valid_walks(model.model_json_schema()):
        model.model_validate_json(text)


@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_schema_admits_is_valid(name):
    valid_walks(SCHEMAS[name])


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0},
        {"exclusiveMaximum": 0},
        {"exclusiveMinimum": 0.1, "maximum": 10.05},
        {"minimum": -99.5, "exclusiveMaximum": -0.3},
        {"minimum": -7, "exclusiveMinimum": -9, "maximum": 101},
        {"exclusiveMinimum": 18, "multipleOf": 3},
        {"maximum": 12, "multipleOf": 0.25},
    ],
    ids=str,
)
def test_bounds_admit_exactly_the_numbers_between_them(bounds):
    wholes = [*range(25), 98, 99, 100, 101, 102, 1002]
    fractions = ["", ".05", ".06", ".1", ".25", ".3", ".31", ".5", ".51"]
    for kind in ("integer", "number"):
        schema = {"type": kind} | bounds
        validator = jsonschema.Draft202012Validator(schema)
        automaton = byte_automaton(schema_pattern(schema))
        for text in map("".join, itertools.product(["", "-"], map(str, wholes), fractions)):
            expected = validator.is_valid(json.loads(text)) and text != "-0"
            assert automaton.matches(text.encode()) == expected, text
        assert not any(automaton.matches(x) for x in (b"", b"-", b"021", b"21.", b"-.5", b"-01"))


def test_tenths_are_valid_both_exactly_and_in_floats():
    texts = valid_walks({"type": "number", "multipleOf": 0.1, "minimum": 0, "maximum": 1}, 200)
    assert "0.2" in texts and all((Fraction(text) * 10).denominator == 1 for text in texts)


def test_dates_follow_the_calendar():
    automaton = byte_automaton(schema_pattern({"type": "string", "format": "date"}))
    checker = jsonschema.FormatChecker()
    for parts in itertools.product([1900, 2000, 2023, 2024], range(14), [0, 1, *range(28, 33)]):
        text = "{}-{:02}-{:02}".format(*parts)
        assert automaton.matches(f'"{text}"'.encode()) == checker.conforms(text, "date"), text


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [(r"^\d$", "7", "٣"), (r"^\w$", "_", "é"), (r"^\W$", "€", "é"), (r"^[^\d]$", "é", "٣")],
)
def test_a_class_has_only_what_it_has_in_both_ascii_and_unicode(pattern, good, bad):
    schema = {"type": "string", "pattern": pattern}
    assert admits(schema, f'"{good}"') and not admits(schema, f'"{bad}"')


@pytest.mark.parametrize("length", [300, 1000])
def test_no_string_is_longer_than_its_maximum(length):
    schema = {"type": "string", "maxLength": length}
    for end in ("a", "é", r"\n"):
        assert admits(schema, f'"{"a" * (length - 1)}{end}"')
        assert not admits(schema, f'"{"a" * length}{end}"')


NULL = {"type": "null"}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else NULL


def test_the_deepest_schema_allowed_works():
    assert admits(nested(24), "[" * 24 + "null" + "]" * 24)


def fan_out(levels, leaf=NULL):
    parts = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 9} for i in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": parts | {f"d{levels}": leaf}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "object", "properties": {"a": {"not": NULL}}}, "#/properties/a: `not`"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "`oneOf` may overlap"),
        ({"allOf": [NULL, NULL]}, "`allOf`"),
        ({"anyOf": [NULL], "type": "string"}, "`type` beside anyOf"),
        ({"type": "string", "format": "datetime"}, "did you mean 'date-time'"),
        ({"type": "string", "pattern": "(?=a)"}, "#: the pattern has a look-ahead"),
        ({"type": "string", "pattern": "aaaa", "maxLength": 3}, "no text fits"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "`minLength` is above"),
        ({"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2}, "no value is valid"),
        ({"items": {"type": "number"}, "uniqueItems": True, "minItems": 2}, "2 different items"),
        ({"type": "object", "properties": {"a": NULL}, "required": ["b"]}, "`required` 'b'"),
        ({"type": "array", "items": {"$ref": "#"}}, "recursive"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"items": {"$ref": "#/$defs/a"}}}}, "recursive"),
        ({"$ref": "other.json"}, "not in the file"),
        ({"type": "string", "enum": [1]}, "no value is valid"),
        ({"type": "text"}, r"\$.type"),
        ({"const": {1, 2}}, "not JSON"),
        (nested(25), "nested more than 24 deep; flatten it"),
        (nested(500), "nested more than 24 deep"),
        (fan_out(12), "more than 2000 parts"),
        (fan_out(3, {"enum": [*range(999)], "minimum": 998}), "written out.*20000 values"),
        ({"enum": [*range(30_000)]}, "more than 20000 values"),
        ({"type": "string", "minLength": 10**9}, "too large.*lower minimum lengths"),
        ({"type": "integer", "multipleOf": 999_983}, "smaller `multipleOf`"),
    ],
)
def test_a_schema_is_refused_by_its_cause(schema, message):
    with pytest.raises(InputError, match=message):
        schema_pattern(schema)
