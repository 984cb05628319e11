"""The layout and the public names."""

import doctest
import importlib

import pytest
from commands import ROOT, python


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("inference.loading", "inference.language_model", "sampling.loop", "sampling.rule"),
        *("sampling.sampler", "sampling.settings", "sampling.stops"),
        *("training.api", "training.callbacks", "training.losses"),
    ],
)
def test_the_examples_in_the_docstrings_run(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"mdlm.{name}"))
    assert attempted and not failed


def test_the_top_of_the_package_has_only_folders():
    assert [path.name for path in (ROOT / "mdlm").glob("*.py")] == ["__init__.py"]


@pytest.mark.parametrize("package", ["mdlm", "mdlm.objectives", "mdlm.sampling", "mdlm.tasks"])
def test_public_names_exist_and_are_documented(package):
    module, manual = importlib.import_module(package), (ROOT / "docs/python.md").read_text()
    for name in module.__all__:
        assert getattr(module, name)
        assert f"`{name}" in manual


def test_help_does_not_import_jax():
    commands = "mdlm.cli.train, mdlm.cli.sample, mdlm.cli.serve, mdlm.eval.cli"
    assert python("-c", f"import sys, {commands}; print('jax' in sys.modules)") == "False\n"
