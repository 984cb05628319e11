"""Assembles a program from an answer that completes a function, or rewrites it among prose."""

import ast
import itertools
import re
from collections.abc import Iterator

from mdlm.eval.benchmarks.answers import without_reasoning
from mdlm.eval.benchmarks.cleanup import parse, unparse

_STRING = r"""(?s:\"{3}.*?\"{3}|'{3}.*?'{3})"""
# A fence or a tag ends a block, unless it is in a docstring.
_FENCE = re.compile(
    rf":\n[ \t]+{_STRING}|(?P<fence>(?<![\"'`])`{{3,}}(?: ?[\w+-]+ *$|python3? )?|^ *~{{3,}}\w*$"
    r"|^</?(?:answer|code)>|</(?:answer|code)>$)",
    re.MULTILINE,
)
# A line and those that continue it: indented lines, comments, closing brackets and clauses.
_CHUNK = re.compile(
    rf"(?:@.*\n)*+(?:{_STRING}|.|\n(?=[\s#)\]}}]|(?:else|elif|except|finally)\b))*+\n?"
)
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef

Statement = ast.stmt | str  # Code that does not parse stays a string.


def assembled_program(prompt: str, answer: str, entry_point: str, tests: str) -> str | None:
    """Returns the prompt and the answer's code, or None if the function does not parse.

    The function is the answer's last definition of `entry_point`, or else its last function body.
    """
    answer = without_reasoning(answer).replace("\r\n", "\n")
    given = parse(prompt) or parse(f"{prompt}\n    pass")
    functions = {x.name: x for x in (given.body if given else []) if isinstance(x, ast.FunctionDef)}
    body: list[ast.stmt] = []
    rest: list[Statement] = []
    for block in _blocks(answer):
        found, others = _split_body([*_statements(block)])
        body = found or body
        rest += others
    versions = [x for x in rest if _defines(x, entry_point) and not _is_stub(x)]
    if len(versions) > 1 and isinstance(versions[-1], str) and versions[-1:] == others[-1:]:
        versions.pop()  # The token limit cut this one off.
    if versions and isinstance(versions[-1], str):
        return None
    if given is None or not (versions or (body and entry_point in functions)):
        return prompt + answer if parse(prompt + answer) else None
    if not versions:
        functions[entry_point].body += body
    # The tests may call the prompt's helpers, which the answer must not replace.
    fixed = (functions.keys() & re.findall(r"\w+", tests)) - {entry_point}
    future = []
    for x in rest:
        if isinstance(x, str) or _is_stub(x) or any(_defines(x, name) for name in fixed):
            continue
        if isinstance(x, ast.ImportFrom) and x.module == "__future__":
            future.append(x)
        elif not _is_usage(x, entry_point):
            given.body.append(x if x in versions[-1:] else _guarded(x))
    return unparse([*future, *given.body])


def _blocks(answer: str) -> Iterator[str]:
    """Yields the text between fences, inside and outside alike, since one may have no partner."""
    start = 0
    for match in _FENCE.finditer(answer):
        if match["fence"]:
            yield answer[start : match.start()]
            start = match.end()
    yield answer[start:]


def _parsed(code: str) -> list[ast.stmt] | None:
    """Parses code that is not indented, is indented, or has lost its first line's indentation."""
    if module := parse(code):
        return module.body
    match parse(f"if 1:\n{code}") or parse(f"if 1:\n    {code.lstrip()}"):
        case ast.Module(body=[ast.If(body=indented, orelse=[]), *others]):
            return [*indented, *others]
    return None


def _statements(block: str) -> Iterator[Statement]:
    """Yields the statements of a block, and skips its prose."""
    if whole := _parsed(block):
        yield from whole
        return
    for chunk in filter(str.strip, _CHUNK.findall(block.lstrip("\n"))):
        if not re.match(r"\s*+[a-z_@]", chunk) and not _parsed(chunk):
            chunk = chunk.partition("\n")[2]  # Indented code may follow a line of prose.
        parsed = _parsed(chunk)
        yield from [chunk] if parsed is None else parsed


def _split_body(statements: list[Statement]) -> tuple[list[ast.stmt], list[Statement]]:
    """Splits off the statements up to the last bare `return`, unless one of them is broken."""
    end = max((i for i, x in enumerate(statements, 1) if _returns(x)), default=0)
    if end:
        end += len([*itertools.takewhile(lambda x: isinstance(x, ast.Raise), statements[end:])])
    body = [x for x in statements[:end] if isinstance(x, ast.stmt)]
    if len(body) < end:
        return [], [x for x in statements if not _returns(x)]
    return body, statements[end:]


def _returns(statement: Statement) -> bool:
    """Returns whether the statement has a `return` or a `yield` outside any function."""
    pending: list[ast.AST] = [] if isinstance(statement, str) else [statement]
    while pending:
        if isinstance(node := pending.pop(), ast.Return | ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(node, _DEFINITIONS):
            pending += ast.iter_child_nodes(node)
    return False


def _defines(statement: Statement, name: str) -> bool:
    match statement:
        case str():
            return bool(re.search(rf"^[ \t]*def {re.escape(name)}\b", statement, re.MULTILINE))
        case ast.FunctionDef(name=defined) | ast.Assign(targets=[ast.Name(id=defined)]):
            return defined == name
    return False


def _is_stub(statement: Statement) -> bool:
    """Returns whether the statement is a function with only a docstring or `...` in it."""
    return isinstance(statement, ast.FunctionDef) and all(
        isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant) for x in statement.body
    )


def _is_usage(statement: ast.stmt, name: str) -> bool:
    """Returns whether the statement is an example that calls the function."""
    if isinstance(statement, _DEFINITIONS) or _defines(statement, name):
        return False
    return any(isinstance(x, ast.Name) and x.id == name for x in ast.walk(statement))


def _guarded(statement: ast.stmt) -> ast.stmt:
    """Makes an error in a statement harmless, since it may be an example's or a word of prose."""
    return ast.Try([statement], [ast.ExceptHandler(None, None, [ast.Pass()])], [], [])
