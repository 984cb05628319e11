"""Loads a model from a training run's folder or from a pretrained checkpoint."""

from pathlib import Path

from mdlm.checkpoints.opening import SPLIT, Checkpoint, Devices
from mdlm.core.errors import out_of_memory
from mdlm.inference.generation import LanguageModel


def load(
    path: str | Path, *, step: int | None = None, weights: str | None = None, mesh: Devices = None
) -> LanguageModel:
    """Loads a trained model for generation.

    Args:
        path: A run folder, a Hugging Face folder, `hf:NAME[@revision]`, or "tiny-sudoku".
        step: The step of a run's checkpoint. The default is the newest.
        weights: "ema" or "raw", for a run. The default is the moving average, if the run kept one.
        mesh: Axis sizes such as `{"fsdp": 4, "tensor": 2}`, which shard the model and its batches
            over all devices. `{}` selects the run's own mesh if that fits. Without a mesh, the
            model is placed on the first device.

    Example:
        >>> import mdlm
        >>> model = mdlm.load("tiny-sudoku")
        >>> model.tokenizer.encode("123").tolist()
        [0, 1, 2]
    """
    with out_of_memory(f"the weights of {path} do not fit, so {SPLIT}"):
        checkpoint = Checkpoint.open(path, step, weights, mesh).fitted()
        return LanguageModel(*checkpoint.read(unstack=True))


def load_stacked(
    path: str | Path, step: int | None, weights: str | None, mesh: Devices = None
) -> LanguageModel:
    """Loads a model with its layers' weights stacked, as training and exporting need them."""
    return LanguageModel(*Checkpoint.open(path, step, weights, mesh).fitted().read())
