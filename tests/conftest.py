import functools
import os
from importlib import metadata
from pathlib import Path

import pytest

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ |= {"JAX_NUMPY_RANK_PROMOTION": "raise"}
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")  # Commands then equal calls, to the last bit.
os.environ["MDLM_DTYPE"] = "float32"  # The tolerances do not depend on the CPU.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Tiny models: compiling dominates.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # A GPU rounds float32 products otherwise.
os.environ.setdefault(  # Each core has its own tests, and 0.10's older emitters compile faster.
    "XLA_FLAGS",
    "--xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false" * metadata.version("jaxlib").startswith("0.10."),
)

import jax
import llada
from commands import TEXT, TINY, TINY_SUDOKU, overrides
from pretrained import write_model

from mdlm.cli import train


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    """Workers and child processes share the programs."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    settings = {"compilation_cache_dir": str(folder), "persistent_cache_min_compile_time_secs": 0.0}
    for name, value in settings.items():
        given = os.environ.setdefault(f"JAX_{name.upper()}", str(value))
        jax.config.update(f"jax_{name}", type(value)(given))


@pytest.fixture(scope="module", autouse=True)
def _stay_under_the_limit_on_mappings():
    """Each compiled program takes some, and Linux allows a process 65,530 by default."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture(scope="session", autouse=True)
def _prepare_data_out_of_the_way(tmp_path_factory):
    os.environ["MDLM_CACHE"] = str(tmp_path_factory.mktemp("prepared"))


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "book.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="session")
def text_run(tmp_path_factory, book):
    """A tiny byte model that has learnt its book, with checkpoints at steps 100 and 200."""
    path = tmp_path_factory.mktemp("runs") / "text"
    flags = [f"--config.data.path={book}", "--config.train.checkpoint_every=100"]
    flags += ["--config.train.steps=200", "--config.train.validate_every=100"]
    train.main(["--config=text", f"--workdir={path}", *TINY, *flags])
    return path


@pytest.fixture(scope="session")
def sudoku_run(tmp_path_factory):
    """A tiny model that solves most 4x4 puzzles."""
    path = tmp_path_factory.mktemp("runs") / "sudoku"
    train.main(["--config=sudoku:4x4", f"--workdir={path}", *TINY_SUDOKU])
    return path


@pytest.fixture(scope="session")
def reflect_run(tmp_path_factory, sudoku_run):
    """That model, post-trained for reflective masking."""
    path = tmp_path_factory.mktemp("runs") / "reflect"
    fields = {"init": sudoku_run, "train.steps": 500, "optimizer.learning_rate": 0.01}
    fields |= {"data.grids": 5000, "train.validate_every": 0}
    train.main(["--config=sudoku:reflect", f"--workdir={path}", *overrides(fields)])
    return path


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail with one line before compiling its work. Returns the line."""

    def run(main, *flags):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(flag) for flag in flags])
        out, err = capsys.readouterr()
        assert stop.value.code == 2
        assert not out
        assert err.startswith("error: ") and err.count("\n") == 1, err
        return err

    return run


@pytest.fixture
def optimised():
    """For a test in which running dominates, and not compiling."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def compiles():
    """The names of the programs that are compiled, or read from the cache, during a test."""
    names = []

    def note(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The folder of a tiny random model of a family, as `transformers` saves it."""
    return functools.cache(lambda kind: write_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def small_llada(tmp_path_factory):
    """Two narrow layers in LLaDA's layout, with its whole vocabulary."""
    return llada.write_model(tmp_path_factory.mktemp("llada"), **llada.SMALL)


@pytest.fixture
def public_data():
    if "MDLM_DATA_DIR" not in os.environ:
        pytest.skip("MDLM_DATA_DIR names no folder of public data")
    return Path(os.environ["MDLM_DATA_DIR"])
