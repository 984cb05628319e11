"""A chat in the terminal, for `sample.py --interactive`."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator

import jax

from mdlm.cli import printing
from mdlm.cli.common import load_model
from mdlm.cli.controls import read_controls
from mdlm.core.config import parse_values
from mdlm.core.errors import InputError
from mdlm.core.progress import say
from mdlm.data.files import Record
from mdlm.data.messages import Message, user_turn
from mdlm.inference.generation import make_decoder, make_sampler
from mdlm.inference.templates import make_templates

_UNUSED = "output", "trace", "live", "revise", "max_gap", "dry_run"


def converse(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    """Answers each line of stdin. A turn that fails or is interrupted stays out of the history."""
    unused = [name for name in _UNUSED if getattr(flags, name)]
    unused += ["num_samples"] * (flags.num_samples > 1)
    unused += ["num_processes"] * (jax.process_count() > 1)
    if unused:
        raise InputError(f"--interactive cannot take --{unused[0]}; leave one out")
    controls, model = read_controls(flags), load_model(flags, [])
    sampler = make_sampler(model, flags.config, parse_values(overrides))
    decoder = make_decoder(model, sampler, flags.stop, flags.seed, controls)
    options = {"max_tokens": flags.max_tokens, "negative_prompt": controls.negative_prompt}
    chats = flags.chat or bool(model.tokenizer.chat_template)
    about = "/clear forgets the chat" if chats else "With no chat template, each line is a prompt"
    say(f"{about}. Ctrl-C stops an answer, and Ctrl-D leaves.")
    history: list[Message] = []
    for line in _lines():
        if line.strip() == "/clear":
            history = []
            continue
        messages, began = [*history, *user_turn(line)], time.perf_counter()
        record = Record(
            line, {"messages": messages} if chats else {}, "the chat" if chats else "the line"
        )
        try:
            answer = printing.stream(
                decoder, *make_templates(model.description, [record], **options)
            )
        except InputError as error:
            say(f"error: {error}" + "; /clear starts a new chat" * bool(history))
        except KeyboardInterrupt:
            print()
        else:
            history = [*messages, {"role": "assistant", "content": answer.text}] * chats
            seconds = time.perf_counter() - began
            say(f"[{answer.tokens} tokens, {answer.passes} passes, {seconds:.1f} s]")


def _lines() -> Iterator[str]:
    if terminal := sys.stdin.isatty():
        import readline  # noqa: F401  It gives `input` line editing and a history.
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " * terminal)).strip():
                yield line
