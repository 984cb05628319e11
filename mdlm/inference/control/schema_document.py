"""Validates a JSON schema, follows its references, and tells the options of a `oneOf` apart."""

import itertools
import json
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jsonschema

from mdlm.core.errors import InputError, explained

MOST_DEPTH, MOST_PARTS, MOST_VALUES, MOST_OPTIONS = 24, 2000, 20_000, 200
Validator = jsonschema.Draft202012Validator
_NOTES = {"title", "description", "default", "examples", "example", "$comment", "$schema", "$id"}
_NOTES |= {"$defs", "definitions", "deprecated", "readOnly", "writeOnly", "discriminator"}
_COMBINATORS = "allOf", "anyOf", "oneOf"
_LISTS = "enum", "required", "properties"
_SECTIONS = "$defs", "definitions", "properties"
# The keywords of each group depend on each other, so those of two schemas cannot be merged.
_LINKED = {"properties", "additionalProperties", "patternProperties"}, {"items", "prefixItems"}


class SchemaError(InputError):
    """An `InputError` that needs no place in the schema added to its message."""


class Part(NamedTuple):
    """A subschema, with its path and the references that lead to it."""

    node: Any
    where: str = "#"
    depth: int = 0
    within: tuple[str, ...] = ()

    def child(self, *keys: str | int) -> "Part":
        """Returns the subschema under `keys`. One that is missing allows anything."""
        node = self.node if keys[0] in self.node else None
        for key in keys:
            node = True if node is None else node[key]
        depth = self.depth + (keys[0] not in _COMBINATORS)
        return Part(node, "/".join([self.where, *map(str, keys)]), depth, self.within)

    def refusal(self, problem: str) -> SchemaError:
        return SchemaError(" ".join(f"the schema at {self.where[-200:]}: {problem}".split()))


def schema_text(schema: Any) -> str:
    """Returns the schema as JSON, once its depth and its size are known to be within the limits."""
    level, values, objects = [schema], 0, 0
    for _ in range(4 * MOST_DEPTH + 4):  # An optional property lies four levels below its object.
        inner = [x.values() if isinstance(x, Mapping) else x for x in level if _is_container(x)]
        values += sum(map(len, inner))
        objects += sum(isinstance(x, Mapping | bool) for x in level)
        _check_counts(objects, values, "the schema")
        if not (level := [x for each in inner for x in each]):
            with explained("the schema is not JSON", "mend it", TypeError, ValueError):
                return json.dumps(schema, allow_nan=False, default=dict)
    raise InputError(f"the schema is nested more than {MOST_DEPTH} deep; flatten it")


def _check_counts(parts: int, values: int, subject: str) -> None:
    if parts > MOST_PARTS or values > MOST_VALUES:
        limit = f"{MOST_PARTS} parts" if parts > MOST_PARTS else f"{MOST_VALUES} values"
        raise SchemaError(f"{subject} has more than {limit}; simplify it")


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def validate(root: Any) -> None:
    try:
        Validator.check_schema(root, format_checker=None)  # We parse the patterns, within limits.
    except jsonschema.SchemaError as error:
        place = Part(root, error.json_path)
        raise place.refusal(f"{error.message:.200}; mend it") from None


class Document:
    """A valid schema. It counts the subschemas that are read, since references multiply them."""

    def __init__(self, root: Any) -> None:
        self._root, self._parts, self._values = root, 0, 0

    def options(self, part: Part) -> list[Part]:
        """Returns alternatives that are valid for `part`, and have no references or combinators."""
        self._count(part.node, parts=1)
        if part.depth > MOST_DEPTH:
            raise SchemaError(f"the schema is nested more than {MOST_DEPTH} deep; flatten it")
        if isinstance(part.node, bool):
            return [part._replace(node={})] * part.node
        node = {k: x for k, x in part.node.items() if k not in _NOTES and not k.startswith("x-")}
        part = part._replace(node=node)
        key = next((key for key in ("$ref", *_COMBINATORS) if key in node), None)
        if key is None:
            return [part]
        if key == "allOf" and node[key][1:]:
            raise part.refusal("`allOf` with several schemas is not supported; merge them")
        if key == "$ref":
            branches = [self._target(part)]
        else:
            branches = [part.child(key, i) for i in range(len(node[key]))]
        groups = [self.options(branch) for branch in branches]
        if key == "oneOf":
            groups = self._exclusive(part, groups)
        found = [option for group in groups for option in group]
        if not (rest := {k: x for k, x in node.items() if k != key}):
            return found
        return [x for option in found for x in self.options(_merged(option, rest, key))]

    def _count(self, node: Any, parts: int) -> None:
        self._parts += parts
        if isinstance(node, dict):
            self._values += len(node) + sum(len(node.get(key, ())) for key in _LISTS)
        _check_counts(self._parts, self._values, "with its references written out, the schema")

    def _target(self, part: Part) -> Part:
        reference = part.node["$ref"]
        if reference in ("#", *part.within):
            raise part.refusal("a recursive `$ref` is not supported; write out its levels")
        mark, section, name = [*urllib.parse.unquote(reference).split("/", 2), "", ""][:3]
        name = name.replace("~1", "/").replace("~0", "~")
        known = self._root.get(section, {}) if section in _SECTIONS else {}
        if mark != "#" or name not in known:
            raise part.refusal(f"`$ref` {reference:.200} is not in the file; put it under $defs")
        return Part(known[name], reference, part.depth, (*part.within, reference))

    def _exclusive(self, part: Part, groups: list[list[Part]]) -> list[list[Part]]:
        """Checks that no value fits two groups. Objects are made to hold the tags that show it."""
        if sum(map(len, groups)) > MOST_OPTIONS:
            raise part.refusal(f"`oneOf` has more than {MOST_OPTIONS} options; use `anyOf`")
        marks = [[self._marks(option) for option in group] for group in groups]
        pairs = (x for two in itertools.combinations(marks, 2) for x in itertools.product(*two))
        if any(_may_overlap(*pair) for pair in pairs):
            fix = "give each its own type or `const` property, or use `anyOf`"
            raise part.refusal(f"the options of `oneOf` may overlap; {fix}")
        return [
            [_requiring(option, mark.tags) for option, mark in zip(*each, strict=True)]
            for each in zip(groups, marks, strict=True)
        ]

    def _marks(self, part: Part) -> "_Marks":
        tags = {}
        for name, node in part.node.get("properties", {}).items():
            if isinstance(node, dict) and node.keys() & {"const", "enum", "$ref"}:
                inner = part.child("properties", name)
                target = self._target(inner).node if "$ref" in node else node
                self._count(target, parts=0)
                if values := _values(node) or _values(target):
                    tags[name] = values
        kinds = {"number" if kind == "integer" else kind for kind in types_of(part.node)}
        return _Marks(kinds, _values(part.node), tags)


class _Marks(NamedTuple):
    """What all values of a schema have in common. An empty set says nothing."""

    types: set[str]
    values: set[Any]
    tags: dict[str, set[Any]]  # The values of those properties that list theirs.


def _may_overlap(a: _Marks, b: _Marks) -> bool:
    if any(x and y and x.isdisjoint(y) for x, y in [(a.types, b.types), (a.values, b.values)]):
        return False
    tagged = any(a.tags[name].isdisjoint(b.tags[name]) for name in a.tags.keys() & b.tags)
    return not (tagged and {"object"} in (a.types, b.types) and not a.values and not b.values)


def _values(node: Any) -> set[Any]:
    """Returns the values that `const` or `enum` allows, if they are all scalars."""
    values = listed_values(node) if isinstance(node, dict) else None
    return set() if not values or any(map(_is_container, values)) else set(values)


def _requiring(part: Part, names: Iterable[str]) -> Part:
    required = [*part.node.get("required", []), *names]
    return part._replace(node=part.node | {"required": required}) if required else part


def _merged(part: Part, others: dict[str, Any], beside: str) -> Part:
    clashes = {key for key in others.keys() & part.node if others[key] != part.node[key]}
    for linked in _LINKED:
        clashes |= linked & others.keys() if linked & part.node.keys() else set()
    if clashes - {"required"}:
        cause = f"`{min(clashes - {'required'})}` beside {beside} is not supported"
        raise part.refusal(f"{cause}; move it inside")
    return _requiring(part._replace(node=others | part.node), others.get("required", []))


def types_of(node: Mapping[str, Any]) -> list[str]:
    return [node["type"]] if isinstance(node.get("type"), str) else node.get("type", [])


def listed_values(node: Mapping[str, Any]) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")
