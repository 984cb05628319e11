"""What format 1 stored must open in every later release. Never remake the files in `frozen/`."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import ROOT, TINY_FIELDS, json_lines

import mdlm
from mdlm.cli import sample, train
from mdlm.eval import cli as evaluation
from mdlm.inference.loading import load_stacked
from mdlm.objectives import choose
from mdlm.objectives.masked import Noised, masked_nll
from mdlm.objectives.parts import row_uniform
from mdlm.sampling import Query

FROZEN = ROOT / "tests/frozen"
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
SAMPLES = json.loads((FROZEN / "samples.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FROZEN / "run", tmp_path / "run")


@pytest.mark.parametrize("name", ["tiny-sudoku", "ema", "raw"])
def test_the_weights_give_the_stored_logits(name):
    model = mdlm.load(name) if "-" in name else mdlm.load(FROZEN / "run", weights=name)
    tokens = jnp.arange(model.config.data.length)[None] % model.tokenizer.size
    logits = model.denoiser(Query.of(tokens, tokens >= 0), 2)
    np.testing.assert_allclose(logits[0], EXPECTED["logits"][name], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", SAMPLES["cases"], ids=lambda case: case["sampler"])
def test_greedy_samples_are_those_of_the_release(case, monkeypatch):
    monkeypatch.chdir(ROOT)
    model = mdlm.load(FROZEN / "run")
    results = model.generate(SAMPLES["prompts"], case["sampler"], **case["settings"])
    assert [[x.text, x.passes, x.finish] for x in results] == case["results"]


def test_the_run_resumes_with_its_optimiser(folder):
    train.main([*EXPECTED["flags"], "--config.train.steps=66", f"--workdir={folder}"])
    losses = [line["loss"] for line in json_lines(folder / "metrics.jsonl")]
    np.testing.assert_allclose(losses, EXPECTED["losses"], rtol=1e-3)


def test_its_calibration_and_its_report_open(folder, tmp_path):
    flags = [f"--checkpoint={folder}", "--task=sudoku", "--limit=16", "--samplers=auto"]
    files = [f"--baseline={FROZEN}/report.json", f"--output={tmp_path}/new"]
    evaluation.main(["score", *flags, *files])
    (then,), (now,) = (
        json.loads(x.read_text())["samplers"] for x in (FROZEN / "report.json", tmp_path / "new")
    )
    assert then.keys() <= now.keys() and then["outputs"] == now["outputs"]


def test_a_newer_format_is_refused_by_name(folder, tmp_path, refused):
    export = shutil.copytree(ROOT / "mdlm/bundled/tiny-sudoku", tmp_path / "export")
    for path in (folder / "run.json", export / "mdlm.json"):
        path.write_text(json.dumps({"format": 2, "config": {"unknown": 1}}))
        message = refused(sample.main, f"--checkpoint={path.parent}")
        assert str(path.parent) in message and "format 2" in message and "upgrade" in message
    assert "format 2" in refused(train.main, *EXPECTED["flags"], f"--workdir={folder}")


def test_a_bfloat16_run_samples_from_bfloat16_weights_and_exports_float32_ones(folder):
    stored = json.loads((folder / "run.json").read_text())
    stored["config"]["model"]["dtype"] = "bfloat16"
    (folder / "run.json").write_text(json.dumps(stored))
    models = mdlm.load(folder), load_stacked(folder, None, None)
    dtypes = [{x.dtype.name for x in jax.tree.leaves(model.denoiser)} for model in models]
    assert dtypes == [{"bfloat16"}, {"float32"}]


@pytest.mark.slow
def test_an_objective_written_for_the_release_trains(book, tmp_path, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Cloze:
        max_t: float
        needs_frozen = False

        def corrupt(self, key, batch, context=None):
            masked = (row_uniform(key, batch.tokens.shape) < self.max_t) & batch.targets
            return Noised(batch, masked, weight=jnp.ones(masked.shape))

        def loss(self, model, noised):
            return masked_nll(model, noised).sum(), noised.masked.sum(dtype=jnp.float32)

    monkeypatch.setitem(choose.OBJECTIVES, "cloze", Cloze)
    fields = {"data.path": book, "objective.name": "cloze", "objective.max_t": 0.15}
    mdlm.train("text", tmp_path, TINY_FIELDS | fields | {"train.log_every": 3})
    first, last = json_lines(tmp_path / "metrics.jsonl")
    assert last["loss"] < first["loss"]
