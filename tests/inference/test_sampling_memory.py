"""The memory that compilers plan for sampling, and what happens if it is too much."""

import re
from importlib import util

import jax
import llada
import numpy as np
import pytest
from commands import json_lines
from pretrained import our_logits, ragged_rows

import mdlm
from mdlm.checkpoints.convert.importing import Pretrained
from mdlm.checkpoints.run_folder import Run
from mdlm.cli.sample import main
from mdlm.configs import sizes
from mdlm.core.config import complete, recipe_fields
from mdlm.sampling import rules

needs_the_gpu_compiler = pytest.mark.skipif(
    not util.find_spec("jax_cuda13_plugin"), reason="the chips extra is not installed"
)
# 32 rows of 1,024 + 1,024 tokens.
BENCHMARK = f"--prompt={'a' * 1024}", "--num_samples=32", "--max_tokens=1024", "--batch_size=32"
# The recipe of a model for each sampler that LLaDA cannot run.
KINDS = {"ar": "text:hybrid", "speculative": "text:hybrid", "edit": "text:edit"}
KINDS |= {"uniform": "text:uniform", "gemma": "text:gemma", "reflect": "text"}
KINDS |= {"lookup": "text:ar", "wedlm": "text:wedlm"}


# The others. Rules that stack share a program, since each takes many seconds to compile.
STACKS = "ancestral", "confidence+revise", "entropy+wino", "klass", "less+asrd", "remdm"
STACKS += ("threshold+tiebreak",)


def test_every_sampler_is_compiled_for_an_h100():
    assert {*KINDS, *"+".join(STACKS).split("+")} == {*rules.names()}


@pytest.fixture(scope="module")
def llada_8b(tmp_path_factory):
    return llada.write_description(tmp_path_factory.mktemp("llada_8b"))


@pytest.fixture
def planned_gb(capsys):
    def dry_run(checkpoint, *flags):
        main([f"--checkpoint={checkpoint}", "--dry_run", *flags])
        found = re.search(r"^bytes per device: ([\d,]+)", capsys.readouterr().out, re.M)
        return int(found[1].replace(",", "")) / 1e9

    return dry_run


@pytest.mark.slow
@needs_the_gpu_compiler
@pytest.mark.parametrize("name", STACKS)
def test_llada_8b_takes_32_gb_of_an_h100_at_benchmark_size(llada_8b, planned_gb, name):
    flags = f"--config={name}", "--config.block_size=32", "--chip=h100"
    assert 16 < planned_gb(llada_8b, *BENCHMARK, *flags) <= 32


@pytest.mark.slow
@needs_the_gpu_compiler
@pytest.mark.parametrize("name", KINDS)
def test_the_other_samplers_hold_no_batch_of_logits_on_an_h100(
    llada_8b, planned_gb, tmp_path, name
):
    fields = recipe_fields(KINDS[name]) | sizes.settings("1b") | {"data.length": 2048}
    fields |= {"objective.name": "reflective"} if name == "reflect" else {}
    Run(tmp_path, complete(fields), Pretrained.read(llada_8b).tokenizer, "").write()
    logits = 32 * 1024 * 126_464 * 4 / 1e9
    assert planned_gb(tmp_path, *BENCHMARK, f"--config={name}", "--chip=h100") < logits


@pytest.mark.slow
@needs_the_gpu_compiler
def test_a_70b_model_samples_on_eight_h100s(tmp_path, planned_gb):
    shape = {"d_model": 8192, "n_layers": 80, "n_heads": 64, "n_kv_heads": 8}
    llada.write_description(tmp_path, **shape, mlp_hidden_size=28672)
    flags = "--config=less", "--chip=h100", "--devices=8", "--config.mesh.tensor=8"
    assert 17 < planned_gb(tmp_path, *BENCHMARK, *flags, "--config.block_size=0") < 40


@pytest.mark.slow
def test_a_cpu_keeps_8b_weights_in_bfloat16_and_never_widens_them_all(
    llada_8b, planned_gb, monkeypatch
):
    monkeypatch.setattr("mdlm.checkpoints.opening.capacity", lambda _: 21 * 10**9)
    assert 16 < planned_gb(llada_8b, "--prompt=a", "--max_tokens=32", "--config=less") < 19


def test_bfloat16_on_a_cpu_gives_the_logits_of_float32(tmp_path, monkeypatch, capsys):
    shape = llada.SMALL | {"d_model": 160, "n_heads": 4, "n_kv_heads": 4}
    folder, rows = llada.write_model(tmp_path, **shape), ragged_rows([9, 5])
    monkeypatch.setattr("mdlm.model.storage._TRANSPOSED_FROM", 0)
    wide = mdlm.load(folder)
    size = sum(x.nbytes for x in jax.tree.leaves(wide.denoiser))
    monkeypatch.setattr("mdlm.checkpoints.opening.capacity", lambda _: size)
    narrow = mdlm.load(folder)
    assert "Using bfloat16" in capsys.readouterr().err
    assert sum(x.nbytes for x in jax.tree.leaves(narrow.denoiser)) == size // 2
    logits = [our_logits(model.denoiser, rows) for model in (narrow, wide)]
    np.testing.assert_allclose(*logits, atol=0.1)


@pytest.mark.slow
def test_a_batch_that_does_not_fit_shrinks_unless_the_user_chose_it(
    text_run, tmp_path, planned_gb, monkeypatch, capsys, refused
):
    job = "--num_samples=8", "--max_tokens=12"
    needed = planned_gb(text_run, *job) * 1e9
    job = f"--checkpoint={text_run}", *job
    main([*job, f"--output={tmp_path}/whole.jsonl"])
    for module in ("decoding", "dry_run"):
        monkeypatch.setattr(f"mdlm.inference.{module}.capacity", lambda _: int(0.9 * needed))
    main([*job, f"--output={tmp_path}/parts.jsonl"])
    rows = re.findall(r"Using batches of (\d)", capsys.readouterr().err)[-1]
    assert json_lines(tmp_path / "parts.jsonl") == json_lines(tmp_path / "whole.jsonl")
    main([*job, "--dry_run"])
    assert f"batch: {rows} row(s)" in capsys.readouterr().out
    with pytest.raises(mdlm.InputError, match=r"^out of memory: 8 row.*lower --batch_size to 4"):
        mdlm.load(text_run).generate([""] * 8, max_tokens=12, batch_size=8)


@pytest.mark.slow
def test_a_single_row_that_cannot_fit_is_refused_before_it_runs(small_llada, monkeypatch, refused):
    monkeypatch.setattr("mdlm.inference.decoding.capacity", lambda _: 10**8)
    message = refused(main, f"--checkpoint={small_llada}", "--prompt=a", "--max_tokens=512")
    assert re.match(r"error: out of memory: 1 row.*lower --max_tokens", message)


def test_a_dry_run_refuses_what_it_cannot_plan(text_run, refused):
    flags = f"--checkpoint={text_run}", "--dry_run"
    assert "no checkpoint of step 7" in refused(main, *flags, "--step=7")
    assert "as <mask:8>" in refused(main, *flags, "--infill=a<mask:?>b")


def test_a_failed_allocation_is_one_line(text_run, monkeypatch, refused):
    def allocate(*_):
        yield jax.numpy.zeros(2**50, "uint8").block_until_ready()

    monkeypatch.setattr("mdlm.inference.running.stream", allocate)
    assert re.match(
        r"error: out of memory.*; lower --max_tokens", refused(main, f"--checkpoint={text_run}")
    )


def test_a_chip_is_only_for_a_dry_run(refused):
    assert "--chip is for a --dry_run" in refused(main, "--checkpoint=tiny-sudoku", "--chip=h100")
