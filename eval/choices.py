"""Answers a multiple-choice question by the likeliest choice."""

import time
from collections.abc import Iterator, Sequence

from mdlm.data.files import Record
from mdlm.data.pairs import Pair, prompt_ids
from mdlm.decoding import Generation, TimedBatch
from mdlm.errors import located
from mdlm.generation import LanguageModel
from mdlm.likelihood import score_continuations
from mdlm.templates import as_chat


def choose(
    model: LanguageModel, records: Sequence[Record], choices: Sequence[str], chat: bool, seed: int
) -> Iterator[TimedBatch]:
    """A batch for each question. Its time includes any compiling."""
    tokenizer = model.tokenizer
    answers = [tokenizer.encode(text.lstrip() if chat else text).tolist() for text in choices]
    for record in records:
        began = time.perf_counter()
        with located(record.where):
            prompt = prompt_ids(as_chat(record) if chat else record, tokenizer)
            pairs = [Pair(prompt + answer, len(prompt)) for answer in answers]
            scores = score_continuations(model, pairs, batch_size=len(pairs), seed=seed)
        best = min(range(len(choices)), key=lambda i: scores[i].nats)
        generation = Generation(
            prompt=record.prompt,
            text=choices[best],
            finish="filled",
            passes=sum(score.passes for score in scores),
            positions=sum(score.positions for score in scores),
            tokens=len(answers[best]),
        )
        yield TimedBatch([generation], time.perf_counter() - began, 0.0)
