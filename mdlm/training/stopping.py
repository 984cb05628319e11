"""Turns SIGINT and SIGTERM into a step at which all hosts save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], bool]]:
    """Yields a function that says whether to stop. Every host must call it at every step."""
    event, several = threading.Event(), jax.distributed.is_initialized()
    handlers: dict[int, Any] = dict.fromkeys(
        [signal.SIGINT, signal.SIGTERM], lambda *_: event.set()
    )
    if several:  # JAX handles SIGTERM itself, and picks a step that no host has passed yet.
        handlers = {signal.SIGINT: lambda *_: os.kill(os.getpid(), signal.SIGTERM)}
    if threading.current_thread() is not threading.main_thread():  # Python would refuse them.
        handlers = {}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield multihost_utils.reached_preemption_sync_point if several else lambda _: event.is_set()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
