"""Extracts a program from a HumanEval answer by the rules of Dream's evaluation.

The rules are those of eval/postprocess_code.py and eval/sanitize.py in github.com/DreamLM/Dream.
"""

import ast
import itertools
import warnings
from collections.abc import Iterable, Iterator

_MAX_LINES = 100


def parse(code: str) -> ast.Module | None:
    """Returns None if `code` is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def unparse(statements: Iterable[ast.stmt]) -> str | None:
    """Returns None if the statements are nested too deeply."""
    try:
        return "\n".join(map(ast.unparse, statements))
    except RecursionError:
        return None


def cleaned_program(prompt: str, answer: str, entry_point: str) -> str | None:
    """Returns the imports and the definitions that `entry_point` needs, or None if it is missing.

    They are taken from the longest run of lines that parses. A function without a `return` is
    dropped, and a later definition replaces an earlier one.
    """
    code = answer.split("```python\n", 1)[-1].partition("```")[0]
    lines = f"{prompt}\n{code}".replace("\t", "    ").strip().splitlines()[:_MAX_LINES]
    body = _longest_valid_run(lines)
    definitions = {name: node for node in body if (name := _defined_name(node))}
    if entry_point not in definitions:
        return None
    needed, found = set[str](), {entry_point}
    while found:
        needed |= found
        used = {name for each in found for name in _used_names(definitions[each])}
        found = (used & definitions.keys()) - needed
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    kept = [node for name, node in definitions.items() if name in needed]
    return unparse([*imports, *kept])


def _longest_valid_run(lines: list[str]) -> list[ast.stmt]:
    """Parses the longest valid run of lines. Blank lines do not count, and the first wins a tie."""
    counts = list(itertools.accumulate((bool(line.strip()) for line in lines), initial=0))
    spans = itertools.combinations(range(len(counts)), 2)
    for start, end in sorted(spans, key=lambda span: counts[span[0]] - counts[span[1]]):
        if module := parse("\n".join(lines[start:end])):
            return module.body
    return []


def _defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef(name=name) if any(isinstance(x, ast.Return) for x in ast.walk(node)):
            return name
        case ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name), *_]):
            return name
    return None


def _used_names(node: ast.AST) -> Iterator[str]:
    """Yields the names that `node` uses. For `a.b`, Dream's script counts `b` and skips `a`."""
    pending = [node]
    while pending:
        match current := pending.pop():
            case ast.Name(id=name) | ast.Attribute(attr=name):
                yield name
            case _:
                pending += ast.iter_child_nodes(current)
