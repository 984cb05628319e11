"""Carries one request from its body to the end of its response."""

import asyncio
import contextlib
import functools
import json
import logging
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from mdlm.core.errors import InputError
from mdlm.inference.results import Generation
from mdlm.inference.trace.steps import Step
from mdlm.serving.completion import Completion, Event
from mdlm.serving.engine import Engine
from mdlm.serving.limits import Refusal
from mdlm.serving.metrics import Metrics
from mdlm.serving.planning import Planner
from mdlm.serving.requests import Body, ChatBody, parse
from mdlm.serving.responses import Json, Reply, error_body, usage


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(400, str(error))
    if isinstance(error, ClientDisconnect):
        return Refusal(499, "the client has disconnected")
    logging.getLogger("uvicorn.error").error("A request failed.", exc_info=error)
    return Refusal(500, "the server failed; its log has the cause")


def json_response(body: Json, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(json.dumps(body), status, headers, "application/json")


class Service:
    """What all requests share. Only the event loop's thread calls it."""

    def __init__(self, planner: Planner, engine: Engine, name: str) -> None:
        self.planner, self.engine, self.name = planner, engine, name
        self.metrics, self._accepted = Metrics(engine), 0
        self.metrics.accepted.set_function(lambda: self._accepted)

    @contextlib.contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Reserves room for `count` completions."""
        room = self.planner.limits.batch_size + self.planner.limits.max_queue
        if count > room:
            raise Refusal(400, f"the request has {count} completions; ask for {room} or fewer", "n")
        if self._accepted + count > room:
            raise Refusal(429, "the queue is full; try again later", code="rate_limit_exceeded")
        self._accepted += count
        try:
            yield
        finally:
            self._accepted -= count


class Exchange(Response):
    """A response that does the work as it is sent, so that one `with` block frees all it holds."""

    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._kind, self._began = service, kind, time.perf_counter()
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._generations: dict[int, Generation] = {}
        self._reply = Reply(service.name, chat=kind is ChatBody)
        self._status = 499

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        with contextlib.ExitStack() as held:
            held.callback(lambda: self._service.metrics.requests.labels(self._status).inc())
            try:
                response = await self._answer(Request(scope, receive), held)
            except Exception as error:
                response = json_response(self._failed(error), self._status)
            await response(scope, receive, send)

    async def _answer(self, request: Request, held: contextlib.ExitStack) -> Response:
        service, loop = self._service, asyncio.get_running_loop()
        self._body = body = parse(self._kind, await self._read(request))
        held.enter_context(service.holding(body.n * len(body.prompts)))
        held.callback(asyncio.create_task(self._watch(request)).cancel)
        self._completions: list[Completion] = await run_in_threadpool(
            service.planner.completions, body
        )

        def emit(index: int, event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

        for index, completion in enumerate(self._completions):
            held.callback(setattr, completion, "cancelled", True)
            completion.emit = functools.partial(emit, index)
            service.engine.submit(completion)
        first = await self._next()  # Until now, a failure can still set the status.
        service.metrics.first_text.observe(time.perf_counter() - self._began)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(self._stream(*first), 200, headers, "text/event-stream")
        while not self._finished:
            await self._next()
        generations = [each for _, each in sorted(self._generations.items())]
        return json_response(self._reply.whole(generations, self._succeeded()))

    async def _read(self, request: Request) -> bytes:
        # A page of another site can send any other type without the browser asking us first.
        kind = request.headers.get("content-type", "").partition(";")[0]
        if kind.strip().lower() != "application/json":
            raise Refusal(400, "the body must be JSON; send `Content-Type: application/json`")
        body, limit = bytearray(), self._service.planner.limits.body_bytes
        too_large = Refusal(413, f"the body is too large; send {limit} bytes or fewer")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise too_large
        return bytes(body)

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait((0, ClientDisconnect()))

    async def _next(self) -> tuple[int, Event]:
        index, event = await self._events.get()
        if isinstance(event, Exception):
            raise event.with_traceback(None) if isinstance(event, InputError) else event
        if isinstance(event, Generation):
            self._generations[index] = event
        return index, event

    @property
    def _finished(self) -> bool:
        return len(self._generations) == len(self._completions)

    async def _stream(self, index: int, event: Event) -> AsyncIterator[str]:
        try:
            yield self._chunk(index, event)
            while not self._finished:
                yield self._chunk(*await self._next())
            used = self._succeeded()
            if self._body.stream_options.include_usage:
                yield _event(self._reply.chunk([], used))
        except Exception as error:
            yield _event(self._failed(error))
        yield "data: [DONE]\n\n"

    def _chunk(self, index: int, event: Event) -> str:
        if isinstance(event, Step):
            return _event(self._reply.piece(index, "", trace=event._asdict()))
        if isinstance(event, Generation):
            return _event(self._reply.piece(index, "", event))
        return _event(self._reply.piece(index, str(event)))

    def _succeeded(self) -> Json:
        metrics, self._status = self._service.metrics, 200
        prompts = sum(each.prompt_tokens for each in self._completions[:: self._body.n])
        used = usage(prompts, [*self._generations.values()])
        for name, counter in metrics.usage.items():
            counter.inc(used[name])
        metrics.latency.observe(time.perf_counter() - self._began)
        return used

    def _failed(self, error: Exception) -> Json:
        self._status = (refusal := as_refusal(error)).status
        return error_body(refusal)


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"
