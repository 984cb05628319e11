"""Renders chat templates in a sandbox. Special tokens typed in a message stay ordinary text."""

import copy
import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mdlm.core.errors import InputError, describe, explained, suggest
from mdlm.data.messages import Messages
from mdlm.data.tokenizers import Tokenizer

# The fallback template for training on chats when the model has no template of its own.
PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
# Unicode noncharacters, inserted to break up any special token that a user has typed.
_BREAK = "\ufdd0\ufdd1\ufdef"
_BUILT_IN = {"messages", "add_generation_prompt", "bos_token", "eos_token"}  # Set by `render`.
_REASONING_TAG = re.compile("think|thought", re.IGNORECASE)


def render(
    tokenizer: Tokenizer,
    messages: Messages,
    answer: bool = True,
    variables: Mapping[str, Any] | None = None,
) -> str:
    """Renders a chat as text for `encode`. With `answer`, it appends the generation prompt."""
    if not tokenizer.chat_template:
        raise InputError(
            "this model has no chat template; give one with --chat_template=FILE (in training, "
            "--config.data.chat_template)"
        )
    given = {
        "tools": None,
        "documents": None,
        **tokenizer.chat_template_kwargs,
        **(variables or {}),
    }
    names = {token: name for name, token in tokenizer.specials.items()}
    bos, eos = names.get(tokenizer.roles.bos_id, ""), names[tokenizer.eos_id]  # type: ignore[arg-type]
    try:
        return compiled(tokenizer.chat_template).render(
            literal(tokenizer, given),
            messages=[literal(tokenizer, x, x["role"] == "assistant") for x in messages],
            add_generation_prompt=answer,
            bos_token=bos,
            eos_token=eos,
        )
    except Exception as error:  # A template's expressions can raise anything.
        raise InputError(
            f"the chat template failed with {describe(error)}; mend the chat or the template"
        ) from error


def literal(tokenizer: Tokenizer, value: Any, assistant: bool = False) -> Any:
    """Breaks up the special tokens in every string of `value`, so that `encode` keeps them as text.

    An `assistant` keeps its reasoning tags, such as `<think>`, since a model writes those itself.
    """
    spelt = re.compile(_any_special(tokenizer, reasoning=not assistant))

    def broken(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {broken(key): broken(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(broken, value))
        if not (isinstance(value, str) and spelt.search(value)):
            return value
        return re.sub(f"(?={spelt.pattern})(.)", rf"\1{_BREAK}", value, flags=re.DOTALL)

    return broken(value)


def encode(tokenizer: Tokenizer, rendered: str, lossy: bool = False) -> list[int]:
    parts = re.split(f"({_any_special(tokenizer)})", rendered)
    texts = [text.replace(_BREAK, "") for text in parts[::2]]
    ids = tokenizer.encode_around(texts, [tokenizer.specials[x] for x in parts[1::2]], lossy)
    prefix = list(tokenizer.roles.prefix) if tokenizer.prefix_chats else []
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """Returns the special token that the template puts right after an answer, if there is one."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ufdd2"}]
    try:
        after = render(tokenizer, chat, answer=False).rpartition("\ufdd2")[2]
    except InputError:  # The error is reported later, if a chat is ever rendered.
        return None
    found = re.match(rf"\s*({_any_special(tokenizer)})", after)
    return tokenizer.specials[found[1]] if found else None


def with_template(
    tokenizer: Tokenizer,
    template: str | None = None,
    arguments: Mapping[str, Any] | str | None = None,
) -> Tokenizer:
    """Returns a copy of `tokenizer` with another chat template, or other arguments for its own.

    `arguments` are variables of the template, as a mapping or a JSON object such as
    `{"enable_thinking": false}`. They are added to those that the tokenizer already has. The
    special token with which the template ends a turn becomes a stop token.
    """
    tokenizer = copy.copy(tokenizer)
    if template is not None:
        tokenizer.chat_template = template
    if arguments:
        given = checked_arguments(arguments, tokenizer.chat_template)
        tokenizer.chat_template_kwargs = tokenizer.chat_template_kwargs | given
    if (turn := end_of_turn(tokenizer)) is not None and turn not in tokenizer.stops:
        stops = (*tokenizer.roles.other_stops, turn)
        tokenizer.roles = dataclasses.replace(tokenizer.roles, other_stops=stops)
        tokenizer.unused = tuple(token for token in tokenizer.unused if token != turn)
    return tokenizer


def checked_arguments(arguments: Any, template: str) -> dict[str, Any]:
    """Parses template arguments. A name that the template never reads is rejected as a typo."""
    cause = f"chat_template_kwargs is {arguments!r:.60}"
    with explained(cause, 'write a JSON object such as {"enable_thinking": false}'):
        text = arguments if isinstance(arguments, str) else json.dumps({**arguments})
        given = {**json.loads(text)}
    with explained("cannot read the chat template", "mend it"):
        known = _variables(template)
    if unknown := given.keys() - known:
        fix = suggest(min(unknown), known) if known else "leave out chat_template_kwargs"
        raise InputError(f"the chat template has no argument {min(unknown)!r}; {fix}")
    return given


def _any_special(tokenizer: Tokenizer, reasoning: bool = True) -> str:
    return _any_of(tuple(tokenizer.specials), reasoning)


@functools.cache
def _any_of(tokens: tuple[str, ...], reasoning: bool) -> str:
    kept = (token for token in tokens if reasoning or not _REASONING_TAG.search(token))
    return "|".join(map(re.escape, sorted(kept, key=len, reverse=True)))


@functools.cache
def _variables(template: str) -> set[str]:
    return jinja2.meta.find_undeclared_variables(_parsed(template)) - _BUILT_IN


@functools.cache
def compiled(template: str) -> jinja2.Template:
    parsed = _parsed(template)
    assert parsed.environment is not None
    return parsed.environment.from_string(parsed)


def _parsed(template: str) -> jinja2.nodes.Template:
    """Parses a template in a sandbox that has the filters and functions of `transformers`."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {
        "raise_exception": refuse,
        "strftime_now": datetime.date.today().strftime,
    }
    return environment.parse(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template))
