"""Renders a chat's prompt and the turn that answers it, and checks that the template loses nothing.

A template ignores the keys that it does not know. So each part of a chat that changes its meaning
is left out in turn, and if the text stays the same, the chat is refused.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from mdlm.core.errors import InputError
from mdlm.data import chat
from mdlm.data.layouts import SYSTEM, field
from mdlm.data.messages import REASONING, Message, Messages, as_text, from_json, objects
from mdlm.data.tokenizers import Tokenizer

_PROBE = "\ufdd2"  # A noncharacter that stands in for a message's text.
_HIDDEN = "\ufdd3"  # One that hides a tag from the template.


class Chat(NamedTuple):
    """The messages before an answer, and the template's variables, such as `tools`."""

    tokenizer: Tokenizer
    messages: Messages
    variables: Mapping[str, Any]

    @classmethod
    def of(cls, tokenizer: Tokenizer, fields: Mapping[str, Any]) -> "Chat":
        """Reads a record's `messages`, with its `system`, `tools` and other template variables."""
        messages = [_adapted(tokenizer, message) for message in fields["messages"]]
        if system := system_prompt(fields):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif messages[0]["content"].strip() != system.strip():
                raise InputError("`system` differs from the chat's system message; remove one")
        variables: dict[str, Any] = {}
        if own := field(fields, "chat_template_kwargs"):
            variables |= chat.checked_arguments(own, tokenizer.chat_template)
        if functions := field(fields, "functions"):
            functions = objects("functions", functions)
            variables["tools"] = [{"type": "function", "function": x} for x in functions]
        if tools := objects("tools", field(fields, "tools") or []):
            variables["tools"] = tools
        if isinstance(documents := field(fields, "documents"), list):
            variables["documents"] = documents
        return cls(tokenizer, messages, variables)

    def prompt(self) -> str:
        """Returns the text that asks for the next assistant turn."""
        text, messages = self._render(), self.messages
        if "tools" in self.variables:
            self._require(
                "`tools`", text, self._replace(variables=_without(self.variables, "tools"))
            )
        if any(message.get("tool_calls") for message in messages):
            uncalled = [_without(message, "tool_calls") for message in messages]
            self._require("`tool_calls`", text, self._replace(messages=uncalled))
        written = (
            {"assistant", "user"}
            if (messages[-1]["content"] or "").strip() in text
            else {"assistant"}
        )
        for role in sorted({message["role"] for message in messages} - written):
            others = [{**x, "content": _PROBE} if x["role"] == role else x for x in messages]
            self._require(f"the role {role!r:.40}", text, self._replace(messages=others))
        return text

    def answered(self, prompt: str, reply: Message) -> str:
        """Returns the text of the chat with the assistant's `reply`, given its own `prompt`."""
        reply = _adapted(self.tokenizer, reply)
        text = self._render(reply)
        if reply.get("tool_calls"):
            self._require("`tool_calls`", text, self, _without(reply, "tool_calls"))
        elif self.tokenizer.chat_template == chat.PLAIN or self._ignores(reply, text):
            text = prompt + chat.literal(self.tokenizer, reply["content"])
        reasoning = _reasoning(reply).strip()
        if reasoning and _PROBE not in self._render(_with_reasoning(reply, reasoning, _PROBE)):
            # DeepSeek-R1's template removes the reasoning even from the last turn.
            reply = self._with_inline_reasoning(reply, reasoning)
            if prompt.rstrip().endswith(("<think>", "</think>")):
                return self._after_tag(prompt.rstrip(), reply)
            text = self._render(reply)
        return text if text.startswith(prompt) else self._after_prompt(prompt, reply, text)

    def _render(self, reply: Message | None = None) -> str:
        messages = [*self.messages, *filter(None, [reply])]
        text = chat.render(self.tokenizer, messages, reply is None, self.variables)
        return text.replace(_HIDDEN, "")

    def _require(self, part: str, text: str, other: "Chat", reply: Message | None = None) -> None:
        """Refuses the chat if `other`, which lacks `part`, has the same `text`."""
        try:
            same = other._render(reply) == text
        except InputError:  # Then the template does read that part.
            return
        if same:
            raise _lost(part)

    def _ignores(self, reply: Message, text: str) -> bool:
        """Returns whether the template writes only prompts, and leaves out the answers."""
        return self._render({**reply, "content": _PROBE}) == text

    def _with_inline_reasoning(self, reply: Message, reasoning: str) -> Message:
        """Puts the reasoning into the content, with tags that the template does not recognize."""
        if "think>" not in self.tokenizer.chat_template:
            raise _lost("the reasoning")
        answer = (reply["content"] or "").rpartition("</think>")[2].lstrip("\n")
        content = f"<{_HIDDEN}think>\n{reasoning}\n<{_HIDDEN}/think>\n\n{answer}"
        return {**_without(reply, *REASONING), "content": content}

    def _after_tag(self, prompt: str, reply: Message) -> str:
        """Continues a prompt that ends in a reasoning tag, with a `reply` that opens its own.

        DeepSeek-V3.1's template closes the reasoning before every answer, so that tag is left out.
        """
        if prompt.endswith("</think>"):
            raise InputError(
                "the turn has reasoning, and the chat template has thinking turned off; remove it, "
                "or turn thinking on with --chat_template_kwargs (in training, "
                "--config.data.chat_template_kwargs)"
            )
        marked = self._render({**reply, "content": _PROBE + reply["content"]})
        if _PROBE not in marked:
            raise _lost("the reasoning")
        return prompt.removesuffix("<think>") + marked.partition(_PROBE)[2]

    def _after_prompt(self, prompt: str, reply: Message, text: str) -> str:
        """Keeps the earlier turns as the model is asked them, if an answer would rewrite them.

        Mistral's template, for one, drops the system message from a chat that is answered.
        """
        *earlier, last = self.messages
        probed = self._replace(messages=[*earlier, {**last, "content": _PROBE}])
        (_, found, asking), (_, _, answering) = (
            probed._render(turn).partition(_PROBE) for turn in (None, reply)
        )
        if not (found and prompt.endswith(asking) and text.endswith(answering)):
            raise _lost("the turn before the answer")
        return prompt.removesuffix(asking) + answering


def system_prompt(fields: Mapping[str, Any]) -> str:
    texts = (as_text(name, x) for name in SYSTEM if (x := field(fields, name)) is not None)
    return next(filter(None, texts), "")


def _lost(part: str) -> InputError:
    return InputError(
        f"the chat template leaves out {part}; remove that from the chat, or give a template that "
        "writes it with --chat_template (in training, --config.data.chat_template)"
    )


def _without(fields: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}


def _reasoning(message: Message) -> str:
    for key in REASONING:
        if message.get(key):
            return as_text(key, message[key])
    before, closed, _ = (message["content"] or "").partition("</think>")
    return before.rpartition("<think>")[2] if closed else ""


def _with_reasoning(message: Message, old: str, new: str) -> Message:
    if keys := [key for key in REASONING if message.get(key)]:
        return {**message, **dict.fromkeys(keys, new)}
    return {**message, "content": message["content"].replace(old, new)}


def _adapted(tokenizer: Tokenizer, message: Message) -> Message:
    """Drops null keys, and gives reasoning and tool calls the form that the template reads."""
    message = {key: value for key, value in message.items() if value is not None}
    if reasoning := next(filter(None, map(message.get, REASONING)), None):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if not message.get("tool_calls"):
        return message
    empty, kinds = _tool_call_form(tokenizer.chat_template)

    def adapted(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(function := call.get("function"), Mapping):
            return {**call, "function": adapted(function)}
        arguments = call.get("arguments")
        if isinstance(arguments, str) and kinds == {dict}:
            return {**call, "arguments": from_json("arguments", arguments or "{}")}
        if isinstance(arguments, dict) and kinds == {str}:
            return {**call, "arguments": json.dumps(arguments, ensure_ascii=False, default=str)}
        return call

    calls = [*map(adapted, message["tool_calls"])]
    return {**message, "content": message["content"] or empty, "tool_calls": calls}


@functools.cache
def _tool_call_form(template: str) -> tuple[str | None, set[type]]:
    """Returns how a template expects an empty `content`, and the types of `arguments` it takes."""
    text, works = '{"key": "value"}', set()
    for empty, arguments in itertools.product(("", None), (text, json.loads(text))):
        function = {"name": "f", "arguments": arguments}
        call = {"id": "012345678", "type": "function", "function": function}
        turn = {"role": "assistant", "content": empty, "tool_calls": [call]}
        with contextlib.suppress(Exception):  # A template's expressions can raise anything.
            messages = [{"role": "user", "content": "?"}, turn]
            rendered = chat.compiled(template).render(messages=messages, bos_token="", eos_token="")
            if text in rendered or (arguments != text and "value" in rendered):
                works.add((empty, type(arguments)))
    empty = None if works and all(each is None for each, _ in works) else ""
    return empty, {kind for each, kind in works if each == empty}
