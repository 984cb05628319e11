"""Exports import again, and `transformers` loads those of its own architectures."""

import json
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import snapshot
from faults import limit_file_size, signal_within_a_draft
from jobs import Job
from models import KINDS, run_of, tiny
from pretrained import CONFIGS, VOCAB, our_logits, ragged_rows, their_logits, their_model

import mdlm
from mdlm.checkpoints.convert import exporting
from mdlm.checkpoints.convert.tensors import write_params
from mdlm.cli.export import main
from mdlm.core.drafts import draft_folder
from mdlm.model.params import params_of

TYPES = {"edit": "a2d-llama", "full": "a2d-llama"}
TYPES |= dict.fromkeys(["hybrid", "ar", "wedlm"], "llama")


def model_type(folder):
    return json.loads((folder / "config.json").read_text())["model_type"]


def assert_same_model(model, other):
    assert model.denoiser.config == other.denoiser.config
    assert model.config.sampler == other.config.sampler
    assert model.tokenizer.to_json() == other.tokenizer.to_json()
    jax.tree.map(
        np.testing.assert_array_equal, params_of(model.denoiser), params_of(other.denoiser)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_imports_again_exactly(tmp_path, kind):
    run = run_of(kind)
    model = mdlm.LanguageModel(tiny(kind), run.tokenizer, run.config)
    assert exporting.export(model, tmp_path / "out") == TYPES.get(kind, "mdlm")
    assert_same_model(model, mdlm.load(tmp_path / "out"))
    if TYPES.get(kind) == "llama":
        rows = ragged_rows([12, 5], vocab=5)
        theirs = their_logits(their_model(tmp_path / "out", "llama"), rows)
        np.testing.assert_allclose(our_logits(model.denoiser, rows), theirs, atol=1e-4)


@pytest.mark.parametrize("kind", CONFIGS)
def test_transformers_loads_an_exported_import_in_shards(pretrained, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(exporting, "write_params", lambda *a: write_params(*a, shard_bytes=50_000))
    main([f"--checkpoint={pretrained(kind)}", f"--output={tmp_path}"])
    assert model_type(tmp_path) == kind and len(list(tmp_path.glob("model-*"))) > 1
    assert_same_model(mdlm.load(pretrained(kind)), mdlm.load(tmp_path))
    rows = ragged_rows([20, 5])
    before, after = (their_logits(their_model(f, kind), rows) for f in (pretrained(kind), tmp_path))
    np.testing.assert_allclose(after[:, :VOCAB], before, atol=1e-5)


def test_an_exported_run_gives_the_same_samples_and_its_tokenizer_loads(text_run, tmp_path):
    import transformers

    main([f"--checkpoint={text_run}", f"--output={tmp_path}/out", "--step=100"])
    models = mdlm.load(text_run, step=100), mdlm.load(tmp_path / "out")
    assert models[0].generate("the", seed=3) == models[1].generate("the", seed=3)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")
    assert theirs.encode("é a") == [*"é a".encode()] and theirs.decode([*"é a".encode()]) == "é a"
    assert (theirs.eos_token_id, theirs.mask_token_id) == (256, 257)


def test_bfloat16_and_a_sudoku_model(sudoku_run, tmp_path):
    main([f"--checkpoint={sudoku_run}", f"--output={tmp_path}", "--dtype=bfloat16"])
    exact, rounded = (params_of(mdlm.load(path).denoiser) for path in (sudoku_run, tmp_path))
    for name, value in exact.items():
        np.testing.assert_array_equal(rounded[name], value.astype(jnp.bfloat16))


def test_an_export_overwrites_nothing(text_run, refused):
    before = snapshot(text_run)
    assert "not an empty folder" in refused(
        main, f"--checkpoint={text_run}", f"--output={text_run}"
    )
    assert snapshot(text_run) == before


def test_a_full_disk_names_the_file_and_leaves_nothing(tmp_path):
    job = Job(main, "--checkpoint=tiny-sudoku", f"--output={tmp_path}/out", prepare=limit_file_size)
    assert job.status() == 2 and "Traceback" not in job.err
    assert f"cannot write {tmp_path}/out/model.safetensors (File too large); make room" in job.err
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_killed_export_is_cleaned_up_at_once_or_by_the_next(tmp_path, number):
    job = Job(signal_within_a_draft, tmp_path / "out", int(number))
    assert job.status() != 0
    assert len([*tmp_path.iterdir()]) == (number == signal.SIGKILL)
    with draft_folder(tmp_path / "running"):  # An export that is still running is left alone.
        main(["--checkpoint=tiny-sudoku", f"--output={tmp_path}/out"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "running"]
