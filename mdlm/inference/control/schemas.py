"""Converts a JSON schema to an expression that matches only valid documents, though not all."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from mdlm.core.errors import InputError, explained, suggest
from mdlm.inference.control import json_numbers, json_strings
from mdlm.inference.control.automata import byte_automaton
from mdlm.inference.control.expressions import (
    Expression,
    Intersection,
    TooLargeError,
    check_size,
    concat,
    literal,
    repeat,
    subsequence,
    union,
)
from mdlm.inference.control.patterns import PatternReader, UnsupportedPatternError
from mdlm.inference.control.schema_document import (
    Document,
    Part,
    SchemaError,
    Validator,
    listed_values,
    schema_text,
    types_of,
    validate,
)

_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": json_numbers.KEYWORDS,
}
_KNOWN = {"type", "enum", "const"}.union(*_KEYWORDS.values())
_SCALARS = ["string", "number", "boolean", "null"]
# The limits on a string's wide characters that are tried when the whole schema is too large. An
# array then has an eighth as many items.
_LIMITS = 8, 16, 32, 64, 128, 256
_QUOTE, _SPACE = literal('"'), repeat(literal(" "), 0, 1)
_COMMA, _COLON = (concat(_SPACE, literal(mark), _SPACE) for mark in ",:")


def schema_pattern(schema: Any) -> Expression:
    """Returns the expression of `schema`, with lower maximum lengths if it would be too large."""
    try:
        return _fitted(schema_text(schema))
    except RecursionError:
        raise InputError("the schema is nested too deeply; flatten it") from None


@functools.lru_cache(maxsize=64)
def _fitted(text: str) -> Expression:
    validate(root := json.loads(text))
    patterns = PatternReader(in_schema=True)

    outcomes: dict[int, Expression | TooLargeError] = {}  # By size, so that none is built twice.

    def attempt(limit: int | None) -> Expression | TooLargeError:
        expression = None
        try:
            expression = _Converter(Document(root), patterns, limit).value(Part(root))
            if expression.size not in outcomes and not byte_automaton(expression).accepts.any():
                raise InputError("no text fits the schema; check that its keywords agree")
        except TooLargeError as error:
            return outcomes.setdefault(expression.size, error) if expression else error
        return outcomes.setdefault(expression.size, expression)

    if not isinstance(best := attempt(None), TooLargeError):
        return best
    if isinstance(best := attempt(_LIMITS[0]), TooLargeError):
        fix = "give it fewer properties, lower minimum lengths or shorter patterns"
        raise InputError(f"the schema is too large: {best.cause}; {fix}")
    for larger in map(attempt, _LIMITS[1:]):
        if isinstance(larger, TooLargeError):
            break
        best = larger
    return best


class _Converter:
    def __init__(self, document: Document, patterns: PatternReader, limit: int | None) -> None:
        self._document, self._patterns = document, patterns
        self._limit, self._size = limit, 0

    def value(self, part: Part) -> Expression:
        return self._any_of(part, self._document.options(part))

    def _any_of(self, part: Part, options: list[Part]) -> Expression:
        if not options:
            raise part.refusal("no value is valid; loosen it")
        found = []
        for option in options:
            try:
                found.append(self._option(option))
            except (SchemaError, TooLargeError):
                raise
            except InputError as error:
                # A decimal is a number, or a string with a look-ahead that we can do without.
                numeric = any(other.node.get("type") == "number" for other in options)
                if not (numeric and isinstance(error, UnsupportedPatternError)):
                    raise option.refusal(str(error)) from None
        return union(found)

    def _option(self, part: Part) -> Expression:
        node = part.node
        if unknown := node.keys() - _KNOWN:
            raise InputError(f"`{min(unknown):.100}` is not supported; remove it")
        if listed_values(node) is not None:
            return union(self._listed(node).values())
        implied = [kind for kind, keywords in _KEYWORDS.items() if keywords & node.keys()]
        return union([self._typed(kind, part) for kind in types_of(node) or implied or _SCALARS])

    def _typed(self, kind: str, part: Part) -> Expression:
        if kind == "object":
            return _enclosed("{", self._members(part), "}")
        if kind == "array":
            return _enclosed("[", self._items(part), "]")
        if kind == "string":
            return self._counted(self._string(part.node))
        if kind in ("integer", "number"):
            return self._counted(json_numbers.numbers(part.node, whole=kind == "integer"))
        return union(map(literal, ["true", "false"] if kind == "boolean" else ["null"]))

    def _counted(self, expression: Expression, counted: int = 0) -> Expression:
        """Adds to the total size, to refuse many large values before all of them are built."""
        self._size += max(expression.size - counted, 0)
        check_size(self._size)
        return expression

    def _listed(self, node: dict[str, Any]) -> dict[str, Expression]:
        """Returns the expression of each valid value of an `enum` or a `const`, by its JSON."""
        if nested := node.keys() & (_KEYWORDS["object"] | _KEYWORDS["array"]):
            raise InputError(f"`{min(nested)}` beside enum is not supported; remove it")
        skipped = {"pattern", "enum" if "const" not in node else ""}  # `re` may take forever.
        validator = Validator({key: x for key, x in node.items() if key not in skipped})
        values = listed_values(node) or []
        strings = any(isinstance(value, str) for value in values)
        shaped = self._string(node) if strings and node.keys() & {"pattern", "format"} else None
        found = {}
        with explained("the values cannot be checked", "use smaller numbers", ArithmeticError):
            for value in filter(validator.is_valid, values):
                own = self._counted(literal(text := _json(value)))
                found[text] = Intersection(own, shaped) if shaped and text[0] == '"' else own
        if not found:
            raise InputError("no value is valid; loosen it")
        return found

    def _string(self, node: dict[str, Any]) -> Expression:
        (low, high), name = _counts(node, "Length"), node.get("format")
        shapes = [self._patterns.read(node["pattern"])] if "pattern" in node else []
        if name in json_strings.FORMATS:
            shapes.append(self._patterns.read(f"^(?:{json_strings.FORMATS[name]})$"))
            high = None if (high or 1) >= json_strings.longest_in_format(name) else high
        elif name not in (None, *json_strings.FREE_FORMATS):
            fix = suggest(name[:100], json_strings.FORMATS, "write a `pattern`")
            raise InputError(f"the `format` {name!r:.100} is not supported; {fix}")
        if low or high is not None or not shapes:
            shapes.append(json_strings.of_length(low, high, self._limit))
        return concat(_QUOTE, functools.reduce(Intersection, shapes), _QUOTE)

    def _items(self, part: Part) -> Expression:
        node, (low, high) = part.node, self._narrowed(*_counts(part.node, "Items"))
        count = len(node.get("prefixItems", []))
        if node.get("uniqueItems") and (high is None or high > 1):
            if count:
                raise InputError("`uniqueItems` beside `prefixItems` is not supported; remove it")
            return self._some_of(self._distinct(part.child("items"), low), low, high)
        if node.get("items") is False or (count and "items" not in node and low <= count):
            high = count if high is None else min(high, count)
        if high is not None and low > high:
            raise InputError("`minItems` is above the number of `prefixItems`; mend one")
        # A tuple is written in full, as far as `maxItems` allows.
        count = min(count, int(node.get("maxItems", count)))
        first = [self.value(part.child("prefixItems", i)) for i in range(count)]
        parts = [x for item in first for x in (_COMMA, item)][1:]
        if high is None or high > count:
            item, more = self.value(part.child("items")), high and high - count
            if not first:
                return self._counted(repeat(item, low, high, _COMMA), item.size)
            parts.append(
                self._counted(repeat(concat(_COMMA, item), max(low - count, 0), more), item.size)
            )
        return concat(*parts)

    def _members(self, part: Part) -> Expression:
        node, (low, high) = part.node, _counts(part.node, "Properties")
        names, required = [*node.get("properties", {})], {*node.get("required", [])}
        if missing := required - {*names}:
            raise InputError(f"`required` {min(missing)!r:.100} has no schema; give it one")
        if not names:
            return self._dictionary(part, *self._narrowed(low, high))
        if clash := node.keys() & {"patternProperties", "propertyNames"}:
            raise InputError(f"`{min(clash)}` beside `properties` is not supported; remove it")
        names = [x for x in names if node["properties"][x] is not False or x in required]
        values = [self.value(part.child("properties", name)) for name in names]
        keys = [self._counted(literal(_json(name))) for name in names]
        members = [concat(key, _COLON, x) for key, x in zip(keys, values, strict=True)]
        return self._some_of(members, low, high, [i for i, x in enumerate(names) if x in required])

    def _dictionary(self, part: Part, low: int, high: int | None) -> Expression:
        keys, values = part.child("propertyNames"), part.child("additionalProperties")
        pattern, *others = [*part.node.get("patternProperties", {})] or [None]
        if others:
            raise InputError("several `patternProperties` are not supported; keep one")
        string: dict[str, Any] = {"type": "string"}
        if pattern is not None:
            string["pattern"], values = pattern, part.child("patternProperties", pattern)
        if keys.node is False or values.node is False:
            return self._some_of([], low, high)
        keys = keys._replace(node=string | {"allOf": [keys.node]}, depth=part.depth)
        value = concat(_COLON, self.value(values))
        if low > 1 or all(listed_values(x.node) for x in self._document.options(keys)):
            return self._some_of(
                [concat(key, value) for key in self._distinct(keys, low)], low, high
            )
        member = concat(self.value(keys), value)
        return self._counted(repeat(member, low, high, _COMMA), member.size)

    def _distinct(self, part: Part, least: int) -> list[Expression]:
        """Splits the values of `part` into groups, such that no value is in two of them."""
        options = self._document.options(part)
        whole, most = self._any_of(part, options), max(least, (self._limit or 256) // 4)
        if all(listed_values(option.node) for option in options):
            listed = {k: x for option in options for k, x in self._listed(option.node).items()}
            scalars = {json.loads(k): x for k, x in listed.items() if k[0] not in "[{"}
            if 0 < len(scalars) <= most:
                return [*scalars.values()]
        kinds = {kind for option in options for kind in types_of(option.node) or [""]}
        if kinds == {"integer"}:  # Nothing else begins with a minus sign, and -0 equals 0.
            starts = [*map(literal, "0123456789"), PatternReader().read("-[1-9]")]
        elif kinds == {"string"} or not any(option.node for option in options):
            starts = [concat(_QUOTE, x) for x in json_strings.initials(most)]
        else:
            return [whole]
        return [Intersection(whole, concat(start, json_strings.ANY_TEXT)) for start in starts]

    def _some_of(
        self, items: list[Expression], low: int, high: int | None, required: Sequence[int] = ()
    ) -> Expression:
        if low > len(items):
            cause = f"{low} different items or keys are needed, and {len(items)} can be written"
            raise InputError(f"{cause}; lower `minItems` or `minProperties`")
        chosen = subsequence(items, _COMMA, low, high, required)
        return self._counted(chosen, sum(item.size for item in items))

    def _narrowed(self, low: int, high: int | None) -> tuple[int, int | None]:
        if high is None or self._limit is None:
            return low, high
        return low, min(high, max(low, self._limit // 8))


def _counts(node: dict[str, Any], name: str) -> tuple[int, int | None]:
    low, high = int(node.get(f"min{name}", 0)), node.get(f"max{name}")
    if high is not None and low > high:
        raise InputError(f"`min{name}` is above `max{name}`; mend one")
    return low, None if high is None else int(high)


def _enclosed(opening: str, inner: Expression, closing: str) -> Expression:
    return concat(literal(opening), _SPACE, inner, _SPACE, literal(closing))


def _json(value: Any) -> str:
    """Returns the JSON of `value`, in which only a lone surrogate is written as a `\\u` escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
