"""Converts chat messages, in OpenAI's or ShareGPT's layout, to those that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mdlm.core.errors import InputError, explained, located

Message = Mapping[str, Any]
Messages = Sequence[Message]

ROLES = "system", "developer", "user", "assistant", "tool", "ipython", "function"
REASONING = "reasoning_content", "thinking", "reasoning"
_ROLE_ALIASES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLE_ALIASES |= dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "model", "bot", "ai"), "assistant"
)
_KEY_ALIASES = {"from": "role", "value": "content"}
# Each of these keys says whether a turn is trained on.
_WEIGHTS = "weight", "train", "training", "loss", "loss_mask"
_UNSUPPORTED = "train_detail", "mask", "refusal", "audio", "image", "images"
_KNOWN = {"role", "content", "tool_calls", "function_call", *_KEY_ALIASES, *REASONING, *_WEIGHTS}
_NO_CHAT = "`messages` is no chat; write a list of objects with `role` and `content`"


def user_turn(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def from_json(name: str, value: Any) -> Any:
    """Parses a structure that is stored as JSON text, as it must be in a CSV cell."""
    if not isinstance(value, str):
        return value
    with explained(f"`{name}` is {value!r:.40}, which is not JSON", "mend it"):
        return json.loads(value)


def read_messages(value: Any) -> list[Message]:
    """Returns the messages, each with a lower-case `role` and a string as its `content`."""
    value = from_json("messages", value)
    if not (isinstance(value, list | tuple) and value):
        raise InputError(_NO_CHAT)
    messages = []
    for number, given in enumerate(value, 1):
        message = _with_standard_keys(given)
        with located(f"message {number}"):
            messages.append(_standard(message))
    return messages


def is_target(message: Message) -> bool:
    """Returns whether training learns from this message."""
    return message["role"] == "assistant" and all(message.get(key) != 0 for key in _WEIGHTS)


def extras(message: Message) -> dict[str, Any]:
    """Returns what a message holds besides its role, text and weight, such as tool calls."""
    plain = "role", "content", *_WEIGHTS
    return {key: x for key, x in message.items() if key not in plain and x not in (None, [])}


def _with_standard_keys(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(_NO_CHAT)
    message = {}
    for key, value in given.items():
        name = str(key).strip().lower()
        message[name if name in _KNOWN else key] = value
    if "role" not in message:
        message = {_KEY_ALIASES.get(key, key): value for key, value in message.items()}
    said = "content", "tool_calls", "function_call"
    if not (isinstance(message.get("role"), str) and any(key in message for key in said)):
        raise InputError(_NO_CHAT)
    return message


def _standard(message: dict[str, Any]) -> Message:
    role = message["role"].strip().lower()
    if role == "function_call":  # ShareGPT gives a call as a turn of its own.
        message |= {"content": "", "function_call": message.get("content")}
        role = "assistant"
    role = _ROLE_ALIASES.get(role, role)
    message["role"] = role if role in ROLES else message["role"]
    if calls := message.get("function_call"):
        calls = from_json("function_call", message.pop("function_call"))
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = objects("tool_calls", calls)
    for key in _WEIGHTS:
        if message.get(key) not in (None, 0, 1):
            raise InputError(f"`{key}` is {message[key]!r:.40}; use 1 to train on a turn, or 0")
    if refused := next(filter(message.get, _UNSUPPORTED), None):
        raise InputError(f"`{refused}` is not supported; remove it, or the example")
    if message.get("content") is None and not extras(message) and is_target(message):
        raise InputError("the `content` is null; give the turn text or `tool_calls`")
    return message | _content(message.get("content"))


def objects(name: str, value: Any) -> list[Mapping[str, Any]]:
    """Returns a list of JSON objects, such as tools or tool calls."""
    value = from_json(name, value)
    if not (isinstance(value, list | tuple) and all(isinstance(x, Mapping) for x in value)):
        raise InputError(f"`{name}` is {value!r:.40}; write it as a list of objects")
    return [*value]


def _content(content: Any) -> dict[str, str]:
    if not isinstance(content, list | tuple):
        return {"content": "" if content is None else as_text("content", content, structures=True)}
    texts = {"content": ""}
    for part in content:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
        key = REASONING[0] if kind in REASONING else "content"
        if kind not in ("text", "input_text", "output_text", *REASONING):
            raise InputError(f"the content has a part of type {kind!r:.40}; keep only text parts")
        texts[key] = texts.get(key, "") + as_text("text", part.get(kind, part.get("text")))
    return texts


def as_text(name: str, value: Any, structures: bool = False) -> str:
    """Returns a string as it is, and a number, a boolean or with `structures` an object as JSON."""
    if isinstance(value, str):
        return value
    cause, fix = f"`{name}` is {value!r:.40}", "write it as a string"
    if not isinstance(value, (int | float | dict) if structures else (int | float)):
        raise InputError(f"{cause}; {fix}")
    with explained(cause, fix):
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
