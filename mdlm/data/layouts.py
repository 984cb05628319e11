"""Converts every known layout of a record to one with a `prompt` or with `messages`.

Training, prompt files and evaluation all read their records through this module.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from mdlm.core.errors import InputError, suggest
from mdlm.data.messages import Message, as_text, from_json, objects, read_messages, user_turn

QUESTION = "Question: {question}\nAnswer:"  # The prompt format that lm-eval uses for GSM8K.
RESPONSES = "response", "completion", "output", "answer"  # The first that a record has is used.
# These fields change what a record means, and training cannot honour them.
_UNSUPPORTED = "image", "images", "audio", "audios", "video", "videos"
_CHATS = "messages", "conversations", "conversation"
_IN_MESSAGES = "role", "content"
INSTRUCTION = "instruction", "input", "context"  # Paragraphs of a prompt in Alpaca and Dolly.
SYSTEM = "system", "system_prompt"
FIELDS = (
    *("text", "prompt", "question", *INSTRUCTION, "history", *RESPONSES, *_CHATS),
    *(*SYSTEM, "tools", "functions", "documents", "chat_template_kwargs", *_IN_MESSAGES),
    *("weight", "label", *_UNSUPPORTED, "choices", "subject", "test", "entry_point"),
)


def parse_columns(text: str) -> dict[str, str]:
    """Parses `prompt=query,response=reply` into each standard field's name in the data."""
    columns = {}
    for item in filter(str.strip, text.split(",")):
        name, equals, own = (part.strip().lower() for part in item.partition("="))
        if not equals or name in columns:
            raise InputError(f"columns is {text!r:.60}; write it as in prompt=query,response=reply")
        if name not in FIELDS:
            fix = suggest(name, FIELDS, "put the standard name first, as in prompt=query")
            raise InputError(f"columns names the unknown field {name!r:.40}; {fix}")
        columns[name] = own
    return columns


def renamed(fields: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Gives fields their standard names. A field that `columns` maps to nothing is dropped."""
    outer = {name: own for name, own in columns.items() if name not in _IN_MESSAGES}
    inner = {name: own for name, own in columns.items() if name in _IN_MESSAGES}
    result = _renamed(fields, outer)
    for key in filter(None, (_key(result, name) for name in _CHATS if inner)):
        if isinstance(turns := from_json(key, result[key]), list):
            result[key] = [_renamed(x, inner) if isinstance(x, dict) else x for x in turns]
    return result


def _renamed(fields: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    keys = {name: _key(fields, own) for name, own in columns.items() if own}
    if missing := [columns[name] for name, key in keys.items() if not key]:
        raise InputError(f"no field {missing[0]!r} among {[*fields]!r:.200}; mend the columns")
    taken = {*keys.values(), *(_key(fields, name) for name in columns)}
    kept = {key: value for key, value in fields.items() if key not in taken}
    return kept | {name: fields[key] for name, key in keys.items()}


def _key(fields: Mapping[str, Any], name: str) -> str:
    """Returns the key that spells `name` in any letter case, or an empty string."""
    return name if name in fields else next((k for k in fields if k.strip().lower() == name), "")


def field(fields: Mapping[str, Any], name: str) -> Any:
    return fields[key] if (key := _key(fields, name)) else None


def response_of(fields: Mapping[str, Any]) -> Any:
    """Returns a record's response, under any of its usual names, or None."""
    return next((x for name in RESPONSES if (x := field(fields, name)) is not None), None)


def standard(fields: Mapping[str, Any], as_chat: bool) -> dict[str, Any]:
    """Returns the record with `messages`, or with a `prompt` that is a string.

    A question or an instruction gets a separator before its answer, unless `as_chat` says that a
    chat template will supply one. Fields that the layout does not use are kept.
    """
    fields = dict(fields)
    if fields.get("messages") not in (None, ""):
        return fields | {"messages": read_messages(fields["messages"])}
    fields.pop("messages", None)
    if isinstance(prompt := fields.get("prompt"), list) or _is_chat(response_of(fields)):
        return _from_completion(fields)
    if "prompt" in fields:
        if not isinstance(prompt, str):
            raise InputError(f"the prompt is {prompt!r:.60}; write it as a string")
        return fields
    if key := next(filter(None, (_key(fields, name) for name in _CHATS)), None):
        messages = read_messages(fields.pop(key))
        return fields | {"messages": messages}
    if "question" in fields:
        return _from_question(fields, as_chat)
    if _key(fields, "instruction") or (_key(fields, "input") and _key(fields, "output")):
        return _from_alpaca(fields, as_chat)
    raise InputError(
        f"no `prompt` field among {[*fields]!r:.200}; say which is which with "
        "--columns=prompt=NAME,response=NAME (in training, --config.data.columns, or "
        "--config.data.field for plain documents)"
    )


def check_trainable(fields: Mapping[str, Any]) -> None:
    """Refuses a record whose other fields say that it should not be learned as it stands."""
    weight, label = (_from_cell(field(fields, name)) for name in ("weight", "label"))
    found = [name for name in _UNSUPPORTED if field(fields, name)]
    found += ["weight"] * (isinstance(weight, int | float) and weight != 1)
    found += ["label"] * (label is False)
    if found:
        raise InputError(
            f"training cannot honour `{found[0]}`: {field(fields, found[0])!r:.40}; remove such "
            f"records, or ignore the field with --config.data.columns={found[0]}="
        )


def _from_cell(value: Any) -> Any:
    """Returns the number or the boolean that a string spells, since a CSV has only strings."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError):
        return float(value)
    return {"true": True, "false": False}.get(value.strip().lower(), value)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(x, dict) and "role" in x for x in value)


def _from_completion(fields: dict[str, Any]) -> dict[str, Any]:
    """Reads TRL's layout, in which the prompt or the completion is a list of messages."""
    prompt = fields.pop("prompt", None)
    asked = user_turn(prompt) if isinstance(prompt, str) else read_messages(prompt)
    messages: list[Message] = [{**x, "weight": 0} if x["role"] == "assistant" else x for x in asked]
    for key in filter(None, (_key(fields, name) for name in RESPONSES)):
        if _is_chat(fields[key]):
            messages += read_messages(fields.pop(key))
            break
    return fields | {"messages": messages}


def _from_question(fields: dict[str, Any], as_chat: bool) -> dict[str, Any]:
    prompt = as_text("question", fields.pop("question"))
    if "response" in fields:
        return fields | {"prompt": prompt}
    if (answer := response_of(fields)) is not None:
        fields["response"] = " " * (not as_chat) + as_text("answer", answer)
    return fields | {"prompt": prompt if as_chat else QUESTION.format(question=prompt)}


def _from_alpaca(fields: dict[str, Any], as_chat: bool) -> dict[str, Any]:
    """Reads an `instruction`, its `input` or `context`, and any `history` of earlier turns."""
    if instances := from_json("instances", fields.pop("instances", None) or None):  # Self-Instruct.
        if len(examples := objects("instances", instances)) > 1:
            raise InputError(f"the instruction has {len(examples)} `instances`; give each a record")
        fields |= examples[0]
    parts = {name: fields.pop(_key(fields, name), None) for name in INSTRUCTION}
    texts = (as_text(name, part) for name, part in parts.items() if part is not None)
    prompt = "\n\n".join(filter(str.strip, texts))
    if not (history := from_json("history", fields.pop(_key(fields, "history"), None) or None)):
        return fields | {"prompt": prompt + "\n\n" * (not as_chat)}
    if not (
        isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history)
    ):
        raise InputError(f"`history` is {history!r:.40}; write it as [[question, answer], ...]")
    roles = "user", "assistant"
    turns = [{"role": roles[i], "content": pair[i]} for pair in history for i in (0, 1)]
    return fields | {"messages": read_messages([*turns, *user_turn(prompt)])}
