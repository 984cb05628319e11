"""Converts prompt-response pairs and chats to token rows for training and scoring."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mdlm.core.errors import InputError, located
from mdlm.core.progress import say_once
from mdlm.core.sizes import round_up
from mdlm.data import chat, layouts
from mdlm.data.files import Record
from mdlm.data.messages import REASONING, ROLES, Messages, as_text, extras, is_target, user_turn
from mdlm.data.rows import Examples
from mdlm.data.tokenizers import Tokenizer
from mdlm.data.turns import Chat, system_prompt

# The field that holds the rest of the turn whose text is the `response`, such as its tool calls.
EXTRAS = "response_extras"


class Pair(NamedTuple):
    tokens: list[int]
    prompt_length: int


def pair_records(
    where: str, fields: dict[str, Any], as_chat: bool, rewarded: bool = False
) -> Iterator[Record]:
    """Yields a record's examples. A chat gives one per assistant turn, with the earlier messages.

    If `rewarded`, a chat that does not end with an assistant turn is a single prompt, and an
    `answer` is left for the reward to check.
    """
    with located(where):
        bare = "question" in fields and layouts.response_of(fields) is None  # For a reward.
        fields = layouts.standard(fields, as_chat or bare)
        layouts.check_trainable(fields)
        messages = fields.pop("messages", None)
        unanswered = not messages or messages[-1]["role"] != "assistant"
        response = fields.get("response") if rewarded else layouts.response_of(fields)
        if response is not None and (unanswered or not is_target(messages[-1])):
            fields["response"] = as_text("response", response)
        elif fields.get("response", "") is None:
            del fields["response"]
        turns = [] if not messages or (rewarded and unanswered) else _assistant_turns(messages)
    if not messages:
        prompt = fields.pop("prompt")
        if not rewarded:
            _note_unused(fields, prompt + fields.get("response", ""))
        yield Record(prompt, fields | ({"messages": user_turn(prompt)} if as_chat else {}), where)
        return
    for i in filter(lambda i: is_target(messages[i]), turns):
        reply, rest = {"response": messages[i]["content"]}, extras(messages[i])
        asked = {"messages": messages[:i]} | reply | ({EXTRAS: rest} if rest else {})
        yield Record(messages[i - 1]["content"], fields | asked, where)
    if not turns or (unanswered and (response is not None or not any(map(is_target, messages)))):
        yield Record(messages[-1]["content"], fields | {"messages": messages}, where)


def _note_unused(fields: dict[str, Any], used: str) -> None:
    """Names the fields that look like a part of the example, but that its layout leaves out."""
    for name in (*layouts.INSTRUCTION, *REASONING):
        if isinstance(text := layouts.field(fields, name), str) and text.strip() not in used:
            say_once(f"`{name}` is not read. To use it, put it into the prompt or the response.")


def _assistant_turns(messages: Messages) -> list[int]:
    """Returns the indices of the assistant's turns. Another role in that place is an error."""
    roles = [message["role"] for message in messages]
    for before, role, after in zip(roles, roles[1:], [*roles[2:], "user"], strict=False):
        if before == after == "user" and role not in ROLES:
            raise InputError(f"the role {role!r:.40} answers the user; name it `assistant`")
    return [i for i, role in enumerate(roles) if i and role == "assistant"]


def prompt_ids(record: Record, tokenizer: Tokenizer, lossy: bool = False) -> list[int]:
    if "messages" not in record.fields:
        return [*record.ids] or tokenizer.encode_prompt(_plain_prompt(record), lossy)
    return chat.encode(tokenizer, Chat.of(tokenizer, record.fields).prompt(), lossy)


def _plain_prompt(record: Record) -> str:
    if layouts.field(record.fields, "tools") not in (None, "", [], "[]"):
        raise InputError("`tools` need a chat; add --chat (in training, --config.data.chat=true)")
    system = system_prompt(record.fields)
    return f"{system}\n\n{record.prompt}" if system else record.prompt


def continued(record: Record, text: str, tokenizer: Tokenizer, lossy: bool = False) -> Pair:
    """Tokenizes a prompt and the text after it as one. A token that spans both is not prompt."""
    if record.ids:
        return Pair([*record.ids, *tokenizer.encode_continuation(text, lossy)], len(record.ids))
    if "messages" in record.fields:
        prompt = Chat.of(tokenizer, record.fields).prompt()
        texts = prompt, prompt + chat.literal(tokenizer, text)
        return _split(*(chat.encode(tokenizer, each, lossy) for each in texts))
    prompt = _plain_prompt(record)
    ids, start = _split(*(tokenizer.encode(each, lossy) for each in (prompt, prompt + text)))
    # A prompt that keeps no token counts as empty, or nothing would predict the first one.
    opening = tokenizer.roles.prefix if start else tokenizer.encode_prompt("")
    return Pair([*opening, *ids], len(opening) + start)


def _split(prompt: list[int], whole: list[int]) -> Pair:
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))
    return Pair(whole, sum(1 for _ in shared))


def encode_pair(record: Record, tokenizer: Tokenizer, lossy: bool = False) -> Pair:
    """Tokenizes a prompt and its response, without the final EOS.

    A chat's response is the whole turn as the template writes it, up to the token that ends it.
    """
    fields = record.fields
    with located(record.where):
        if "messages" not in fields or "response" not in fields:
            return continued(record, fields.get("response", ""), tokenizer, lossy)
        asked = Chat.of(tokenizer, fields)
        reply = {**fields.get(EXTRAS, {}), "role": "assistant", "content": fields["response"]}
        texts = (prompt := asked.prompt()), asked.answered(prompt, reply)
        tokens, start = _split(*(chat.encode(tokenizer, text, lossy) for text in texts))
    if ends := [i for i in range(start, len(tokens)) if tokens[i] in tokenizer.stops]:
        tokens = tokens[: ends[-1] + (tokens[ends[-1]] != tokenizer.eos_id)]
    return Pair(tokens, start)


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
