"""Recovers the held-out split of a model's training data."""

import glob
from pathlib import Path

from mdlm.core.errors import InputError
from mdlm.data import readers
from mdlm.data.corpus import Corpus
from mdlm.inference.language_model import LanguageModel
from mdlm.objectives.choose import built_in_class
from mdlm.tasks.text import split_corpus


def held_out(model: LanguageModel, fix: str) -> Corpus:
    data = model.config.data
    if data.source:
        raise InputError(f"the model's data came from code, which only training runs; {fix}")
    if data.own_answers:
        raise InputError(f"the model was trained on generated answers, and not on a text; {fix}")
    if not (data.path and (data.held_out or data.validation_path)):
        raise InputError(f"the model has no held-out text, as it held nothing out; {fix}")
    elsewhere = readers.is_data_set(data.path) or glob.has_magic(data.path)
    if not (elsewhere or Path(data.path).exists()):
        raise InputError(
            f"the run has no held-out text, as its text {data.path} is not here; {fix}"
        )
    rewarded = built_in_class(model.config).rewarded
    train, rest = split_corpus(model.config, model.tokenizer, rewarded)
    if train.about.sha256 != model.origin["data_sha256"]:
        raise InputError(f"{data.path} has changed since training; {fix}")
    return rest
