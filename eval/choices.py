"""Answers a multiple-choice question by the likeliest choice."""

import time
from collections.abc import Iterator, Sequence

from mdlm.core.errors import located
from mdlm.data.files import Record
from mdlm.data.pairs import Pair, prompt_ids
from mdlm.eval.benchmarks import Choices
from mdlm.inference.decoding import TimedBatch
from mdlm.inference.language_model import LanguageModel
from mdlm.inference.likelihood import check_length, score_continuations
from mdlm.inference.results import Generation
from mdlm.inference.templates import as_chat
from mdlm.parallel.placement import fitting_rows, mesh_of


def choose(
    model: LanguageModel, records: Sequence[Record], choices: Choices, chat: bool, seed: int
) -> Iterator[TimedBatch]:
    """Yields answers in batches of one question per batch shard. Times include compilation."""
    tokenizer, texts = model.tokenizer, choices.texts
    answers = [tokenizer.encode_continuation(text.lstrip() if chat else text) for text in texts]
    suffix = tokenizer.roles.suffix or ((tokenizer.eos_id,) if choices.eos else ())
    longest = max(map(len, answers))
    size = fitting_rows(1, mesh_of(model.denoiser))
    rows = size if longest == 1 else size * len(texts)  # Answers of one token share a row.

    def pairs_of(record: Record) -> list[Pair]:
        with located(record.where):
            prompt = prompt_ids(as_chat(record) if chat else record, tokenizer)
            if choices.max_length:
                prompt = prompt[longest + len(suffix) - choices.max_length :]
            check_length(len(prompt) + longest + len(suffix), model.config.data.length)
        return [Pair(prompt + answer, len(prompt)) for answer in answers]

    for start in range(0, len(records), size):
        began, batch = time.perf_counter(), records[start : start + size]
        pairs = [pair for record in batch for pair in pairs_of(record)]
        scored = score_continuations(model, pairs, batch_size=rows, seed=seed, suffix=suffix)
        generations = []
        for index, record in enumerate(batch):
            scores = scored[index * len(texts) : (index + 1) * len(texts)]
            best = min(range(len(texts)), key=lambda i: scores[i].nats)
            generation = Generation(
                prompt=record.prompt,
                text=texts[best],
                finish="filled",
                passes=sum(score.passes for score in scores),
                positions=sum(score.positions for score in scores),
                tokens=len(answers[best]),
            )
            generations.append(generation)
        yield TimedBatch(generations, time.perf_counter() - began, 0.0)
