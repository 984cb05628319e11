"""The layout and the public names."""

import ast
import importlib

import pytest
from commands import ROOT, python


def imported(folder):
    for path in (ROOT / folder).rglob("*.py"):  # Does not follow the symlinks.
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [("sampling", "mdlm"), ("mdlm", "mdlm.eval"), ("configs", "mdlm.eval"), ("eval", "eval")],
)
def test_imports_point_one_way(folder, forbidden):
    names = list(imported(folder))
    assert names
    assert not [n for n in names if n.startswith((forbidden, "sampling", "eval", "configs"))]


@pytest.mark.parametrize("package", ["mdlm", "mdlm.sampling"])
def test_public_names_exist_and_are_documented(package):
    module, manual = importlib.import_module(package), (ROOT / "docs/python.md").read_text()
    for name in module.__all__:
        assert getattr(module, name)
        assert f"`{name}" in manual


def test_help_does_not_import_jax():
    commands = "mdlm.cli.train, mdlm.cli.sample, mdlm.eval.cli"
    assert python("-c", f"import sys, {commands}; print('jax' in sys.modules)") == "False\n"
