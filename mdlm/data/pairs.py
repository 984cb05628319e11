"""Converts prompt-response pairs and chats to token rows for training and scoring."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mdlm.core.errors import InputError, located
from mdlm.core.sizes import round_up
from mdlm.data import chat
from mdlm.data.files import Record
from mdlm.data.rows import Examples
from mdlm.data.tokenizers import Tokenizer

QUESTION = "Question: {question}\nAnswer:"  # The prompt format that lm-eval uses for GSM8K.


class Pair(NamedTuple):
    tokens: list[int]
    prompt_length: int


def pair_records(
    where: str, fields: dict[str, Any], as_chat: bool, whole_chats: bool = False
) -> Iterator[Record]:
    """Yields a record's examples. A chat gives one per assistant turn, with the earlier messages.

    With `whole_chats`, a chat that does not end with an assistant turn is a single prompt.
    """
    if "messages" in fields:
        with located(where):
            messages = chat.checked(fields.pop("messages"))
        turns = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
        turns = [] if whole_chats and messages[-1]["role"] != "assistant" else turns
        for i in turns or [len(messages)]:
            reply = {"response": messages[i]["content"]} if turns else {}
            asked = {"messages": messages[:i]}
            yield Record(messages[i - 1]["content"], fields | asked | reply, where)
        return
    key = "prompt" if "prompt" in fields else "question"
    if not isinstance(prompt := fields.pop(key, None), str):
        raise InputError(
            f"{where}: no `prompt`, `messages` or document among {list(fields)}; name one so, or "
            "set --config.data.field"
        )
    if key == "question" and "answer" in fields and "response" not in fields:
        if type(answer := fields["answer"]) not in (str, int, float):
            raise InputError(f"{where}: the answer is {answer!r:.40}; write it as a string")
        fields["response"] = f"{'' if as_chat else ' '}{answer}"
        prompt = prompt if as_chat else QUESTION.format(question=prompt)
    if not isinstance(fields.get("response", ""), str):
        raise InputError(f"{where}: no `response` that is a string; give each prompt one")
    asked = {"messages": chat.user_turn(prompt)} if as_chat else {}
    yield Record(prompt, fields | asked, where)


def prompt_ids(record: Record, tokenizer: Tokenizer, lossy: bool = False) -> list[int]:
    if "messages" not in record.fields:
        return [*record.ids] or tokenizer.encode_prompt(record.prompt, lossy)
    rendered = chat.render(tokenizer, chat.checked(record.fields["messages"]))
    return chat.encode(tokenizer, rendered, lossy)


def encode_pair(record: Record, tokenizer: Tokenizer, lossy: bool = False) -> Pair:
    """Tokenizes a prompt and its response, without the final EOS."""
    with located(record.where):
        prompt = prompt_ids(record, tokenizer, lossy)
        response = tokenizer.encode(record.fields.get("response", ""), lossy)
    turn = chat.end_of_turn(tokenizer) if "messages" in record.fields else None
    end = [] if turn in (None, tokenizer.eos_id) else [turn]
    return Pair([*prompt, *response, *end], len(prompt))


def too_long(record: Record, pair: Pair, length: int, fix: str) -> InputError:
    return InputError(
        f"{record.where}: the prompt, the response and EOS take {len(pair.tokens) + 1} tokens, "
        f"and the model's length is {length}; {fix}"
    )


def pair_examples(pairs: Sequence[Pair], eos_id: int, length: int, block_size: int) -> Examples:
    """Builds rows of a prompt, its response, and EOS up to the end of the block (or of the row).

    The model sees the same EOS padding when sampling, and the loss on it teaches the model how long
    a response should be.
    """
    tokens = np.full((len(pairs), length), -1, np.int32)
    for row, (ids, _) in zip(tokens, pairs, strict=True):
        row[: round_up(len(ids) + 1, block_size or length)] = eos_id
        row[: len(ids)] = ids
    return Examples(tokens, np.array([pair.prompt_length for pair in pairs], np.int32))
