"""Ten patterns and ten schemas, each of which fits 64 bytes, and walks through automata."""

import random

import numpy as np

PATTERNS = [
    r" [A-Z][a-z]+[.!]",
    r"[0-9]{4}-(0[1-9]|1[0-2])-[0-3][0-9]",
    r"yes|no|not sure",
    r"[a-z]+@[a-z]+\.(com|org)",
    r"(é|ü|ß|日本|🙂){2,5}",
    r"-?\d+(\.\d{1,3})?",
    r"(?i)(the [a-z]{3,5} ){2,3}",
    r"a*(ba*ba*)*",
    r'"[^"\n]{3,12}"',
    r"(\([0-9]{3}\) )?[0-9]{3}-[0-9]{4}",
]


def _object(required=None, **properties):
    required = [*properties] if required is None else required
    return {"type": "object", "properties": properties, "required": required}


_WORD, _FLAG = {"type": "string", "maxLength": 6}, {"type": "boolean"}
SCHEMAS = {
    "five fields": _object(
        name={"type": "string"},
        age={"type": "integer", "minimum": 0, "maximum": 120},
        job={"enum": ["cook", "pilot"]},
        ok=_FLAG,
        pay={"type": "number"},
    ),
    "nested": _object(a=_object(b=_object(c=_FLAG)), d=_WORD),
    "enums": {"enum": ["a.b", 'say "x"\n', 1.5, None, [1, "|"], {"k.": False}, 2**70 + 1]},
    "arrays": {
        "type": "array",
        "items": {"type": "array", "items": _FLAG, "maxItems": 2},
        "minItems": 1,
    },
    "optional": _object(["b"], a=_WORD, b={"type": "integer"}, c={"type": "null"}),
    "all optional": _object([], x=_FLAG, y=_FLAG) | {"additionalProperties": False},
    "non-ASCII": _object(**{"größe": {"enum": ["小", "大", "🙂"]}, 'a"\\.': _WORD}),
    "references": _object(p={"$ref": "#/$defs/point"}) | {"$defs": {"point": _object(x=_FLAG)}},
    "unions": {
        "anyOf": [{"type": ["string", "null"], "minLength": 2, "maxLength": 4}, {"const": 7}]
    },
    "patterns": _object(
        id={"type": "string", "pattern": "^[A-Z].{1,3}$|^x$"},
        n={"type": "integer", "exclusiveMinimum": -3, "maximum": 2.5},
    ),
}


def walks(automaton, count, wander=200):
    """Yields random accepted texts. After `wander` bytes, a walk heads for the nearest match."""
    rng, (moves, accepts) = random.Random(0), automaton
    onward = [sorted({*row} - {0}) for row in moves.tolist()]
    sources, nearer = [[] for _ in onward], dict.fromkeys(np.flatnonzero(accepts).tolist())
    for state, targets in enumerate(onward):
        for target in targets:
            sources[target].append(state)
    for target in (pending := [*nearer]):
        pending += (found := [state for state in sources[target] if state not in nearer])
        nearer |= dict.fromkeys(found, target)
    for _ in range(count if nearer else 0):
        state, text = 1, b""
        while not accepts[state] or (onward[state] and len(text) < wander and rng.random() < 0.8):
            target = rng.choice(onward[state]) if len(text) < wander else nearer[state]
            text, state = text + bytes([rng.choice(np.flatnonzero(moves[state] == target))]), target
        yield text.decode()
