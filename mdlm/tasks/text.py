"""The text task: plain text, prompt-response pairs or chats, read from `data.path`."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from mdlm.core.config import Require
from mdlm.core.errors import InputError
from mdlm.core.progress import say
from mdlm.data import chat, prepare, readers
from mdlm.data.corpus import Corpus
from mdlm.data.files import read_text
from mdlm.data.tokenizers import Tokenizer
from mdlm.tasks import Source, Task


class Text(Task):
    reads_files = True

    def check(self, require: Require) -> None:
        """Does nothing, since these settings can only be checked once `source` reads the files."""

    def source(self, tokenizer: Tokenizer | None, *, decodes: bool, rewarded: bool) -> Source:
        assert tokenizer is not None
        config, data = self.config, self.config.data
        if not (data.chat_template or tokenizer.chat_template or readers.is_plain(data.path)):
            tokenizer.chat_template = chat.PLAIN * prepare.has_chats(data.path, data)
        tokenizer = with_own_template(tokenizer, data)
        train, held_out = split_corpus(config, tokenizer, rewarded)
        if train.paired and data.prompt_length:
            raise InputError("each row has its own prompt; set --config.data.prompt_length to 0")
        if train.paired and data.packing == "mdlm":
            raise InputError("pairs are not packed; set --config.data.packing=documents")
        if rewarded and not (train.paired or data.prompt_length):
            note = (
                f"{data.path} has no `prompt` field, so every rollout starts from an empty prompt"
            )
            say(note)
        train = dataclasses.replace(train, sliding=train.about.kind == "text")
        if train.size < 1:
            raise InputError(
                f"{data.path} leaves no pair to train on; lower --config.data.held_out"
                if train.paired
                else f"{data.path} has {len(train.span)} tokens to train on, less than one row of "
                f"{data.length}; use a longer file, or lower --config.data.length"
            )
        count = config.train.validation_rows
        rows = np.arange(min(count, held_out.size)) * max(held_out.size // count, 1)
        validation = held_out.batch(rows[:0] if held_out.about.unanswered else rows)
        prompts = list(map(held_out.example, rows.tolist()))
        return Source(
            tokenizer,
            train,
            validation,
            train.about.sha256,
            train.example,
            prompts,
            held_out.paired,
        )


def with_own_template(tokenizer: Tokenizer, data: ConfigDict) -> Tokenizer:
    """Applies the config's chat template and its variables, if it has any."""
    if not (data.chat_template or data.chat_template_kwargs):
        return tokenizer
    template = read_text(data.chat_template) if data.chat_template else None
    return chat.with_template(tokenizer, template, data.chat_template_kwargs)


def split_corpus(config: ConfigDict, tokenizer: Tokenizer, rewarded: bool) -> tuple[Corpus, Corpus]:
    """Returns the training corpus and the held-out corpus."""
    data = config.data
    corpus = Corpus.open(data.path, config, tokenizer, rewarded)
    if not data.validation_path:
        return corpus.split(data.held_out)
    return corpus, Corpus.open(data.validation_path, config, tokenizer, rewarded)
