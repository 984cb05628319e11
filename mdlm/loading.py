"""Opens a trained model."""

from pathlib import Path

from mdlm.errors import InputError
from mdlm.generation import LanguageModel
from mdlm.model.params import with_params
from mdlm.rounds import config_at
from mdlm.training.checkpoints import read_weights
from mdlm.training.run_folder import Run, read_auto


def load(path: str | Path, *, step: int | None = None, weights: str | None = None) -> LanguageModel:
    """The model in a run folder, at `step` or at its newest checkpoint.

    `weights` is "ema" or "raw". By default it is the moving average, if the run kept one.
    """
    run = Run.read(Path(path))
    kept = ["ema", "raw"] if run.config.optimizer.ema else ["raw"]
    weights = weights or kept[0]
    if weights not in kept:
        raise InputError(f"{path} has no {weights!r} weights; use {' or '.join(kept)}")
    step, params = read_weights(run, step, weights)
    denoiser = with_params(run.model_config, params)
    origin = {"path": str(path), "step": step, "weights": weights}
    origin["data_sha256"] = run.data_fingerprint
    config, auto = config_at(run.config, step), read_auto(run.path, step, weights)
    return LanguageModel(denoiser, run.tokenizer, config, origin, auto)
