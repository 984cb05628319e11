"""Loads a model from a training run's folder or from a pretrained checkpoint."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from jax.sharding import Mesh

from mdlm.checkpoints.opening import SPLIT, Checkpoint, Devices
from mdlm.checkpoints.weights import Step
from mdlm.core import arguments as kinds
from mdlm.core.errors import out_of_memory
from mdlm.core.sizes import DTYPES
from mdlm.inference.language_model import LanguageModel


@kinds.checks(
    path=kinds.PATH,
    step=kinds.WHOLE | kinds.one_of("best") | kinds.NONE,
    weights=kinds.TEXT | kinds.NONE,
    mesh=kinds.instance('a dict such as {"fsdp": 4}', Mapping, Mesh) | kinds.NONE,
    dtype=kinds.one_of(*DTYPES) | kinds.NONE,
    quantize=kinds.one_of("int8") | kinds.NONE,
    drafter=kinds.PATH | kinds.NONE,
)
def load(
    path: str | os.PathLike,
    *,
    step: Step = None,
    weights: str | None = None,
    mesh: Devices = None,
    dtype: str | None = None,
    quantize: str | None = None,
    drafter: str | os.PathLike | None = None,
) -> LanguageModel:
    """Loads a trained model for generation.

    Args:
        path: A run folder, a Hugging Face folder, `hf:NAME[@revision]`, or a bundled model:
            "tiny-sudoku" or "smollm2-drafter".
        step: The step of a run's checkpoint, or "best". The default is the newest.
        weights: "ema" or "raw", for a run. The default is the moving average, if the run kept one.
        mesh: Axis sizes such as `{"fsdp": 4, "tensor": 2}`, which shard the model and its batches
            over all devices. `{}` selects the run's own mesh if that fits. Without a mesh, the
            model is placed on the first device.
        dtype: "float32" or "bfloat16" for the inputs of matrix products, or "auto" for whichever
            is faster here. The default is the model's own setting, which is usually "auto".
        quantize: "int8" for 8-bit weights and products. Such a model cannot be trained or saved.
        drafter: The folder or `hf:NAME` of a drafter for this model, which makes `speculative` its
            default sampler.

    Example:
        >>> import mdlm
        >>> model = mdlm.load("tiny-sudoku")
        >>> model.tokenizer.encode("123")
        [0, 1, 2]
    """
    with out_of_memory(f"the weights of {path} do not fit, so {SPLIT}"):
        checkpoint = Checkpoint.open(
            os.fspath(path), step, weights, mesh, drafter=os.fspath(drafter) if drafter else None
        )
        checkpoint = checkpoint.in_dtype(dtype, quantize).fitted()
        model = LanguageModel(*checkpoint.read(unstack=True))
    if not checkpoint.rounds_for_speed:
        return model
    same = dataclasses.replace(checkpoint, step=model.origin["step"])
    return dataclasses.replace(
        model, _originals=(model.denoiser, lambda: same.read("float32").denoiser)
    )


def load_stacked(
    path: str | Path, step: Step, weights: str | None, mesh: Devices = None
) -> LanguageModel:
    """Loads a model with its layers' weights stacked, as training and exporting need them."""
    checkpoint = Checkpoint.open(path, step, weights, mesh).fitted()
    return LanguageModel(*checkpoint.read("float32" if checkpoint.rounds_for_speed else ""))
