"""Starts the engine and the HTTP server."""

import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn

from mdlm.serving.access import Access
from mdlm.serving.app import make_app
from mdlm.serving.engine import Engine
from mdlm.serving.planning import Planner


@contextlib.contextmanager
def ready(planner: Planner, access: Access, name: str) -> Iterator[uvicorn.Server]:
    """Compiles the usual shapes, and yields a server that has yet to run."""
    with Engine(planner.limits) as engine:
        engine.prepare(planner.usual())
        app = make_app(planner, engine, access, name)
        yield uvicorn.Server(uvicorn.Config(app, log_level="warning"))


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextlib.contextmanager
def in_background(planner: Planner, key: str = "") -> Iterator[str]:
    """Serves on a free loopback port from a thread of this process, and yields the URL."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ready(planner, Access(key), "mdlm") as server,
    ):
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()
