"""Converts a JSON schema to a regex that matches only valid documents.

outlines-core builds the regex. It silently ignores keywords that it does not support, so the schema
is first reduced to those that it does.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import jsonschema
from outlines_core.json_schema import build_regex_from_schema

from mdlm.core.errors import InputError, explained
from mdlm.inference.control.patterns import spelt_out

_NOTES = {"title", "description", "default", "examples", "$comment", "$schema", "deprecated"}
_NOTES |= {"$id", "$defs", "definitions", "readOnly", "writeOnly"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern"},
    "integer": _BOUNDS,
    **dict.fromkeys(["number", "boolean", "null"], frozenset[str]()),
}
_ESCAPED = '"\\' + "".join(map(chr, range(32)))  # JSON strings must escape these.
_MOST_INTEGERS, _MOST_PARTS = 1000, 2000
_SLOT = "choice9f3c1e7a5b"
_Validator = jsonschema.Draft202012Validator


def schema_pattern(schema: Any) -> str:
    with explained("the schema cannot be read", "simplify it"):
        try:
            _Validator.check_schema(schema)
        except jsonschema.SchemaError as error:
            cause = f"{error.json_path}: {error.message:.200}"
            raise InputError(f"the schema at {cause}; mend it") from None
        reducer = _Reducer(schema)
        pattern = build_regex_from_schema(json.dumps(reducer.reduced(schema, "#", ())))
        return re.sub(f'"{_SLOT}([0-9]+)"', lambda slot: reducer.choices[int(slot[1])], pattern)


class _Reducer:
    def __init__(self, root: Any) -> None:
        self._root, self._parts, self.choices = root, 0, list[str]()

    def reduced(self, node: Any, where: str, within: tuple[str, ...]) -> dict[str, Any]:
        """Returns `node` with references inlined and only keywords that the regex enforces."""
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise InputError(f"the schema has more than {_MOST_PARTS} parts; simplify it")
        keys = node.keys() - _NOTES if isinstance(node, Mapping) else set()

        def allow(*known: str, beside: str = "") -> None:
            if unknown := keys - {*known}:
                raise _refusal(where, f"`{min(unknown)}`{beside} is not supported", "remove it")

        if "$ref" in keys:
            allow("$ref", beside=" beside $ref")
            return self.reduced(
                self._target(node["$ref"], where, within), node["$ref"], (*within, node["$ref"])
            )
        if "anyOf" in keys:
            allow("anyOf", beside=" beside anyOf")
            options = enumerate(node["anyOf"])
            return {"anyOf": [self.reduced(x, f"{where}/anyOf/{i}", within) for i, x in options]}
        if keys & {"enum", "const"}:
            allow("enum", "const", "type", *_BOUNDS, *_KEYWORDS["string"], beside=" beside enum")
            return self._valid_among(node.get("enum", [node.get("const")]), node, where)
        kinds = node.get("type", []) if keys else []
        kinds = [kinds] if isinstance(kinds, str) else kinds
        of_kinds = {key for kind in kinds or _KEYWORDS for key in _KEYWORDS[kind]}
        allow("type", *of_kinds, beside=f" on a {'/'.join(kinds)}" * bool(kinds))
        if not kinds:
            raise _refusal(where, "a value of any type is not supported", "give it a `type`")
        if "number" in kinds:
            allow(*keys - _BOUNDS, beside=" on a number")
        typed = [self._typed(kind, node, where, within) for kind in kinds]
        return {"anyOf": typed} if typed[1:] else typed[0]

    def _target(self, reference: str, where: str, within: tuple[str, ...]) -> Any:
        if reference in ("#", *within):
            raise _refusal(where, "a recursive `$ref` is not supported", "write out its levels")
        mark, section, name = [*reference.split("/", 2), "", ""][:3]
        if mark != "#" or name not in (self._root.get(section) or ()):
            raise _refusal(where, f"`$ref` {reference} is not in the file", "put it under $defs")
        return self._root[section][name]

    def _typed(self, kind: str, node: Any, where: str, within: tuple[str, ...]) -> dict[str, Any]:
        own: dict[str, Any] = {"type": kind} | {
            key: node[key] for key in _KEYWORDS[kind] & node.keys()
        }
        for size in ("Length", "Items"):
            if own.get(f"min{size}", 0) > own.get(f"max{size}", math.inf):
                raise _refusal(where, f"`min{size}` is above `max{size}`", "mend one")
        own |= {key: int(x) for key, x in own.items() if key.endswith(("Length", "Items"))}
        if kind == "object":
            properties, required = node.get("properties", {}), node.get("required", [])
            if missing := {*required} - properties.keys():
                raise _refusal(where, f"`required` {min(missing)!r} has no schema", "give it one")
            if not properties and node.get("additionalProperties") is not False:
                raise _refusal(where, "an object of any keys is not supported", "list `properties`")
            inner = {
                _escaped(name): self.reduced(each, f"{where}/properties/{name}", within)
                for name, each in properties.items()
            }
            return {"type": kind, "properties": inner, "required": [*map(_escaped, required)]}
        if kind == "array":
            return own | {"items": self.reduced(node.get("items"), f"{where}/items", within)}
        if "pattern" in own:
            if own.keys() & {"minLength", "maxLength"}:
                raise _refusal(
                    where, "`pattern` beside a length is not supported", "put it in there"
                )
            return own | {"pattern": f"(?:{spelt_out(own['pattern'], _ESCAPED, search=True)})"}
        if own.keys() & _BOUNDS:
            low = max(own.get(key, -math.inf) for key in ("minimum", "exclusiveMinimum"))
            high = min(own.get(key, math.inf) for key in ("maximum", "exclusiveMaximum"))
            if high - low > _MOST_INTEGERS:
                cause = f"`minimum` and `maximum` must both stand, within {_MOST_INTEGERS}"
                raise _refusal(where, cause, "narrow them, or remove them")
            return self._valid_among(range(math.floor(low), math.ceil(high) + 1), own, where)
        return own

    def _valid_among(self, values: Any, node: Any, where: str) -> dict[str, Any]:
        """Returns a placeholder for our own regex of the valid `values`.

        outlines-core would write object keys and long integers incorrectly.
        """
        valid = filter(_Validator(node).is_valid, values)
        texts = [json.dumps(value, ensure_ascii=False, allow_nan=False) for value in valid]
        if not texts:
            raise _refusal(where, "no value is valid", "loosen it")
        self.choices.append(f"(?:{'|'.join(map(re.escape, texts))})")
        return {"const": f"{_SLOT}{len(self.choices) - 1}"}


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _refusal(where: str, cause: str, fix: str) -> InputError:
    return InputError(f"the schema at {where}: {cause}; {fix}")
