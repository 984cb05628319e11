"""`mdlm.train`, which runs the training command from Python."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from mdlm.core import arguments as kinds
from mdlm.core.paths import location
from mdlm.core.progress import say
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.loading import load
from mdlm.training import loop
from mdlm.training.callbacks import Callback
from mdlm.training.recipe import load_recipe


@kinds.checks(
    config=kinds.instance("a recipe's name or a ConfigDict", str, os.PathLike, ConfigDict)
    | kinds.NONE,
    workdir=kinds.PATH,
    overrides=kinds.dict_of('a dict such as {"train.steps": 9}', kinds.TEXT, kinds.ANYTHING)
    | kinds.NONE,
    callbacks=kinds.list_of("a list of mdlm.Callback objects", kinds.instance("", Callback)),
)
def train(
    config: str | os.PathLike | ConfigDict | None,
    workdir: str | os.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[Callback] = (),
) -> LanguageModel:
    """Trains a model as `train.py` does, resuming if `workdir` has a checkpoint, and returns it.

    SIGINT and SIGTERM save a checkpoint, and then raise `KeyboardInterrupt`.

    Args:
        config: A recipe such as "text:block", a config file, or a `ConfigDict`. None resumes
            the run with its own config.
        workdir: The run folder.
        overrides: Config fields by name, as in `{"data.path": "book.txt"}`.
        callbacks: These run in addition to those that `train.callbacks` names.

    Example:
        >>> import tempfile, mdlm
        >>> small = {"train.steps": 2, "model.layers": 1, "train.validate_every": 0}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mdlm.train("sudoku:4x4", folder, small).origin["step"]
        2
    """
    folder = location(os.fspath(workdir))
    spec = os.fspath(config) if isinstance(config, os.PathLike) else config
    resolved = load_recipe(spec, overrides or {}, folder)
    step = loop.train(resolved, folder, callbacks=callbacks)
    if step < resolved.train.steps:
        say(f"Stopped and saved at step {step}. The same call resumes.")
        raise KeyboardInterrupt
    return load(folder, mesh={})
