"""The installed package, from a folder that has modules of the same names as ours."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile

import jax
import pytest
from commands import ROOT, TINY, overrides

import mdlm

pytestmark = pytest.mark.slow
OWN = """
import os

import mdlm


def lines(count=200):
    return (f"line {i}" for i in range(count))


class Kill(mdlm.Callback):
    def on_metrics(self, step, metrics):
        if step == 5:
            os.kill(os.getpid(), 9)
"""


@pytest.fixture
def source(tmp_path):
    skipped = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=skipped)


@pytest.fixture
def run(tmp_path):
    (home := tmp_path / "home").mkdir()
    for name in ("sampling", "eval", "configs"):
        (home / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    plain |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    plain.pop("PYTHONPATH", None)

    def run(*command, status=0):
        result = subprocess.run(command, cwd=home, env=plain, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout

    return run


def test_the_wheel_works_in_a_fresh_environment(source, run, tmp_path, book):
    run(sys.executable, "-m", "build", source)  # An sdist, and a wheel from that.
    (wheel,) = source.glob("dist/*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"mdlm"}
    scripts = tmp_path / "venv/bin"
    run(os.environ.get("MDLM_WHEEL_PYTHON", sys.executable), "-m", "venv", scripts.parent)
    run(scripts / "pip", "install", "--no-compile", wheel)
    installed = run(scripts / "pip", "freeze").lower()
    assert "tensorflow" not in installed and "torch" not in installed

    home = tmp_path / "home"
    shutil.copy(ROOT / "examples/cloze.py", home)
    (home / "own.py").write_text(OWN)
    fields = {"objective.name": "cloze.py:Cloze", "objective.rate": 0.3, "model.dropout": 0.1}
    fields |= {"data.source": "own:lines", "train.checkpoint_every": 2, "train.log_every": 1}
    train = scripts / "mdlm-train", "--config=text", *TINY, *overrides(fields)
    run(*train, "--workdir=whole")
    run(*train, "--workdir=r", "--config.train.callbacks=own:Kill", status=-signal.SIGKILL)
    assert 0 < max(int(x.name) for x in home.glob("r/checkpoints/?")) < 6
    run(scripts / "mdlm-train", "--workdir=r", "--config.train.callbacks=")
    whole, resumed = (jax.tree.leaves(mdlm.load(home / name).denoiser) for name in ("whole", "r"))
    assert all((a == b).all() for a, b in zip(whole, resumed, strict=True))
    for name in ("cloze.py", "own.py"):
        (home / name).unlink()
    assert run(scripts / "mdlm-sample", "--checkpoint=r", "--infill=a<mask>b").startswith("a")
    likelihood = run(scripts / "mdlm-eval", "likelihood", "--checkpoint=r", f"--data={book}")
    assert "bits per byte" in likelihood
    assert run(scripts / "mdlm-sample", "--checkpoint=tiny-sudoku").strip().isdigit()
    code = f"import mdlm; print(mdlm.load('{ROOT}/tests/frozen/run').origin['step'])"
    assert run(scripts / "python", "-c", code) == "60\n"


def test_a_git_url_installs_every_file(source, run, tmp_path):
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=all"]):
        run(*git, *command)
    site = tmp_path / "site"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", f"--target={site}"
    run(*pip, f"git+file://{source}")
    walk = os.walk(source / "mdlm", followlinks=True)
    wanted = {os.path.relpath(f"{top}/{name}", source) for top, _, names in walk for name in names}
    assert "mdlm/sampling/loop.py" in wanted
    assert {str(x.relative_to(site)) for x in (site / "mdlm").rglob("*") if x.is_file()} == wanted
    # Without `site`, the editable install of this clone is out of sight.
    paths = f"PYTHONPATH={site}:{sysconfig.get_path('purelib')}"
    command = sys.executable, "-S", site / "bin/mdlm-sample", "--checkpoint=tiny-sudoku"
    assert run("env", paths, *command).strip().isdigit()
