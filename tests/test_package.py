"""The layout, the public names, and the installed package."""

import ast
import importlib
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from commands import ROOT, TINY, python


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


@pytest.mark.slow
def test_i1_the_wheel_works_in_a_fresh_environment_beside_a_users_own_modules(tmp_path, book):
    def run(*command):
        result = subprocess.run(command, cwd=home, env=plain, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    home, source, scripts = tmp_path / "home", tmp_path / "source", tmp_path / "venv/bin"
    home.mkdir()
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    skipped = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=skipped)
    run(sys.executable, "-m", "build", source)  # An sdist, and a wheel from that.
    (wheel,) = source.glob("dist/*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"mdlm"}
    run(sys.executable, "-m", "venv", scripts.parent)
    run(scripts / "pip", "install", wheel, "--constraint", ROOT / "requirements.txt")
    installed = run(scripts / "pip", "freeze").lower()
    assert "tensorflow" not in installed and "torch" not in installed

    for name in ("sampling", "eval", "configs"):
        (home / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    run(scripts / "mdlm-train", "--config=text", f"--config.data.path={book}", *TINY, "--workdir=r")
    assert run(scripts / "mdlm-sample", "--checkpoint=r", "--infill=a<mask>b").startswith("a")
    assert "bits per byte" in run(scripts / "mdlm-eval", "likelihood", "--checkpoint=r")
    assert run(scripts / "mdlm-sample", "--checkpoint=tiny-sudoku").strip().isdigit()
    code = "import mdlm; print(mdlm.load('r').generate('a', 'less', max_tokens=1)[0].passes)"
    assert run(scripts / "python", "-c", code) == "1\n"
