"""Loads the data that a config describes, for its objective."""

import copy

import numpy as np
from ml_collections import ConfigDict

from mdlm.checkpoints.convert.vocabulary import named_tokenizer
from mdlm.core.errors import InputError
from mdlm.data import prepare
from mdlm.data.tokenizers import ByteTokenizer, CharTokenizer, Tokenizer
from mdlm.data.users import stored_source
from mdlm.objectives.choose import objective_class
from mdlm.tasks import Source, task_of


def load_source(config: ConfigDict, tokenizer: Tokenizer | None = None) -> Source:
    """Loads the training data. Pass `tokenizer` if the run has stored or inherited one."""
    config = with_stored_source(config)
    task, objective = task_of(config), objective_class(config)
    if task.reads_files and tokenizer is None:
        tokenizer = make_tokenizer(config.data)
    return task.source(tokenizer, decodes=objective.decodes, rewarded=objective.rewarded)


def with_stored_source(config: ConfigDict) -> ConfigDict:
    """Returns the config with the records of any `data.source` as its `data.path`."""
    if config.data.source:
        config, data = copy.deepcopy(config), config.data
        config.data.path = stored_source(data.source, dict(config.get("source", {})), data.field)
    return config


def choose_draft_vocabulary(config: ConfigDict, source: Source) -> None:
    """Fills in `drafter.vocabulary` with the most frequent targets of up to 20,000 rows."""
    own, size, mask_id = config.drafter, source.tokenizer.size, source.tokenizer.mask_id
    if not all(type(x) is int and 0 <= x < size and x != mask_id for x in own.vocabulary):
        raise InputError("drafter.vocabulary holds more than token ids; leave it out")
    if own.layers and not own.vocabulary and 0 < own.vocab_size < size:
        counts, rows = np.zeros(size), np.arange(source.train.size)
        rows = rows[:: len(rows) // 20_000 + 1]
        for batch in map(source.train.batch, np.array_split(rows, len(rows) // 256 + 1)):
            counts += np.bincount(batch.tokens[batch.targets], minlength=size)
        counts[mask_id] = -1
        own.vocabulary = tuple(
            np.sort(np.argsort(-counts, kind="stable")[: own.vocab_size]).tolist()
        )


def make_tokenizer(data: ConfigDict) -> Tokenizer:
    if data.tokenizer == "chars":
        return CharTokenizer(prepare.alphabet(data.path, data))
    return ByteTokenizer() if data.tokenizer == "bytes" else named_tokenizer(data.tokenizer)
