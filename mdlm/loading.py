"""Opens a trained model: a run folder, or a pretrained one."""

from pathlib import Path

from jax.sharding import Mesh

from mdlm import hub
from mdlm.convert.importing import OWN, Pretrained
from mdlm.errors import InputError
from mdlm.generation import LanguageModel
from mdlm.model.config import compute_dtype
from mdlm.model.params import with_params
from mdlm.rounds import config_at
from mdlm.training.checkpoints import read_weights
from mdlm.training.run_folder import Run, model_config, read_auto


def load(path: str | Path, *, step: int | None = None, weights: str | None = None) -> LanguageModel:
    """The model in a run folder, in a Hugging Face folder, or at `hf:NAME[@revision]`.

    A run's is that of `step`, or of its newest checkpoint. `weights` is "ema" or "raw". By default
    it is the moving average, if the run kept one.
    """
    if not _is_run(path) and (step or weights):
        raise InputError(f"{path} has just one set of weights; leave out --step and --weights")
    return _load_run(Path(path), step, weights) if _is_run(path) else _load_pretrained(path)


def load_onto(path: str, mesh: Mesh | None, dtype: str) -> LanguageModel:
    """Sharded as training will have it. Pretrained weights are read as `dtype`."""
    return (
        _load_run(Path(path), mesh=mesh) if _is_run(path) else _load_pretrained(path, mesh, dtype)
    )


def read_description(path: str) -> Run | Pretrained:
    """The config and the tokenizer, without the weights."""
    return Run.read(Path(path)) if _is_run(path) else Pretrained.read(path)


def _is_run(path: str | Path) -> bool:
    return Run.exists(Path(path)) or not hub.is_pretrained(path)


def _load_run(
    path: Path, step: int | None = None, weights: str | None = None, mesh: Mesh | None = None
) -> LanguageModel:
    run = Run.read(path)
    kept = ["ema", "raw"] if run.config.optimizer.ema else ["raw"]
    weights = weights or kept[0]
    if weights not in kept:
        raise InputError(f"{path} has no {weights!r} weights; use {' or '.join(kept)}")
    step, params = read_weights(run, step, weights, mesh)
    denoiser = with_params(run.model_config, params)
    origin = {"path": str(path), "step": step, "weights": weights}
    origin["data_sha256"] = run.data_fingerprint
    config, auto = config_at(run.config, step), read_auto(run.path, step, weights)
    return LanguageModel(denoiser, run.tokenizer, config, origin, auto)


def _load_pretrained(name: str | Path, mesh: Mesh | None = None, dtype: str = "") -> LanguageModel:
    found = Pretrained.read(name)
    config, tokenizer = found.config, found.tokenizer
    params = found.params(dtype or compute_dtype(config.model.dtype), mesh)
    origin = {"path": str(name), "step": None, "weights": None}
    origin["data_sha256"] = found.data_fingerprint
    if found.folder.parent.name == "snapshots":
        origin["revision"] = found.folder.name
    denoiser = with_params(model_config(config, tokenizer), params)
    return LanguageModel(
        denoiser, tokenizer, config, origin, hub.read_json(found.folder / OWN).get("auto")
    )
