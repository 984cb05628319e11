"""Serves a model through the OpenAI API, with a chat page."""

import argparse
import ipaddress
import os
import signal
import socket
from collections.abc import Sequence

from mdlm.cli.common import Parser, add_loading_flags, count, load_model, one_line_errors, take_mesh
from mdlm.cli.process import keep_compiled_programs, keep_freed_memory
from mdlm.core.errors import InputError, explained
from mdlm.core.plugins import optional_module
from mdlm.core.progress import say
from mdlm.serving.limits import Limits

_LIMITS = {
    "batch_size": "the most completions that are decoded at once",
    "max_queue": "the most that wait for them",
    "max_prompt_tokens": "the longest prompt",
    "max_tokens": "the longest completion",
}


def _parser() -> Parser:
    epilog = "Set a default as in --config.temperature=0.8. MDLM_API_KEY turns on a key."
    parser = Parser(prog="mdlm-serve", description=__doc__, epilog=epilog)
    add_loading_flags(parser)
    add = parser.add_argument
    add("--config", help="the sampler of requests that name none (default: the checkpoint's own)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    add("--allow_no_key", action="store_true", help="let other machines in without a key")
    for name, meaning in _LIMITS.items():
        default = getattr(Limits(), name)
        add(f"--{name}", type=count, default=default, help=f"{meaning} (default: {default})")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = _parser().parse_with_overrides(argv)
    key = os.environ.get("MDLM_API_KEY", "")
    with _bound(flags, key) as listener:
        _serve(flags, overrides, key, listener)


def _bound(flags: argparse.Namespace, key: str) -> socket.socket:
    """Takes the port before the model loads. Connections are refused until the server is ready."""
    failure, fix = f"cannot listen on {flags.host}:{flags.port}", "choose another --host or --port"
    with explained(failure, fix, OSError, OverflowError, UnicodeError):
        found = socket.getaddrinfo(flags.host or None, 0, type=socket.SOCK_STREAM)
        family, kind, protocol, _, (address, *_) = found[0]
        if not (key or flags.allow_no_key or ipaddress.ip_address(address).is_loopback):
            raise InputError(
                f"--host={flags.host} lets other machines in; set MDLM_API_KEY, or add "
                "--allow_no_key"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address, flags.port))
    return listener


def _serve(
    flags: argparse.Namespace, overrides: dict[str, str], key: str, listener: socket.socket
) -> None:
    keep_freed_memory()
    keep_compiled_programs()
    server = optional_module("mdlm.serving.server", "serve")
    from mdlm.core.config import parse_values
    from mdlm.serving.access import Access
    from mdlm.serving.planning import Planner

    flags.mesh = take_mesh(overrides)
    limits = Limits(**{name: getattr(flags, name) for name in _LIMITS})
    planner = Planner(load_model(flags, []), limits, flags.config, parse_values(overrides))
    access = Access(key, local_only=not (key or flags.allow_no_key))
    say("Compiling the usual shapes.")
    with server.ready(planner, access, flags.checkpoint) as http:
        # uvicorn finishes the running requests, and then passes the signal on to this handler.
        signal.signal(signal.SIGTERM, lambda *_: setattr(http, "should_exit", True))
        with explained(f"cannot listen on port {flags.port}", "choose another --port", OSError):
            listener.listen()
        say(f"Serving {flags.checkpoint} at {server.url_of(listener)}")
        http.run([listener])
