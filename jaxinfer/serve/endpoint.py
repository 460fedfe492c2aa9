"""Carries a POST from its body to its last byte: parsing, the handler, streaming, errors, and clients that hang up."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jaxinfer.errors import EngineError, JaxinferError
from jaxinfer.serve import limits
from jaxinfer.serve.body import Shape, parse_body, read_body
from jaxinfer.serve.errors import as_http_error, error_body, error_response
from jaxinfer.serve.exchange import Exchange
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import EventStream, Json, json_response

logger = logging.getLogger(__name__)

Handler = Callable[[Exchange, Any], Awaitable[Json | EventStream]]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the events back
]


class Endpoint:
    """An ASGI app. A handler does all its checking before it returns, so a bad request never starts a stream."""

    def __init__(self, service: Service, shape: type[Shape], handler: Handler) -> None:
        self._service = service
        self._shape = shape
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = _Reply(Request(scope, receive), send)
        try:
            with Exchange(self._service) as exchange:
                scope["usage"] = exchange.usage
                await _until(self._service.stopping.wait(), self._answer(exchange, reply), self._stopped)
        except ClientDisconnect:
            return
        except Exception as error:
            if not isinstance(error, JaxinferError):
                logger.exception("A request to %s failed", scope["path"])
            await reply.fail(error)

    def _stopped(self) -> Exception:
        return self._service.unavailable or EngineError("The server is shutting down.")

    async def _answer(self, exchange: Exchange, reply: "_Reply") -> None:
        if error := self._service.unavailable:
            raise EngineError(str(error))
        body = await read_body(reply.request, exchange.reserve_body)

        async def respond() -> None:
            result = await self._handler(exchange, await exchange.in_thread(parse_body, body, self._shape))
            if isinstance(result, EventStream):
                await reply.stream(result)
            else:
                response = await exchange.in_thread(json_response, result)
                await response(reply.request.scope, reply.request.receive, reply.send)

        # After the body, the only message left to receive is that the client has gone.
        await _until(reply.request.receive(), respond(), ClientDisconnect)


class _Reply:
    def __init__(self, request: Request, send: Send) -> None:
        self.request = request
        self.send = send
        self._stream: EventStream | None = None
        self._last_event_time = 0.0
        self._sending = asyncio.Lock()  # Events may be numbered, and must leave in the order that they were made.

    async def stream(self, stream: EventStream) -> None:
        await self.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._stream, self._last_event_time = stream, time.monotonic()
        keeping_alive = asyncio.create_task(self._keep_alive(stream))
        try:
            # `send` waits for a slow reader, and meanwhile the engine merges that request's outputs into one.
            async with contextlib.aclosing(stream.events) as events:
                async for event in events:
                    await self._send_event(event)
        finally:
            keeping_alive.cancel()
        await self.send({"type": "http.response.body"})

    async def fail(self, cause: Exception) -> None:
        error, scope = as_http_error(cause), self.request.scope
        if self._stream is None:
            await error_response(error, scope["path"])(scope, self.request.receive, self.send)
            return
        scope["late_status"] = error.status
        event = self._stream.on_failure(error_body(error, scope["path"]))
        await self.send({"type": "http.response.body", "body": event})

    async def _send_event(self, event: bytes) -> None:
        async with self._sending:
            await self.send({"type": "http.response.body", "body": event, "more_body": True})
        self._last_event_time = time.monotonic()

    async def _keep_alive(self, stream: EventStream) -> None:
        while True:
            last = self._last_event_time
            await asyncio.sleep(last + limits.KEEP_ALIVE_SECONDS - time.monotonic())
            if self._last_event_time == last:
                await self._send_event(stream.on_silence())


async def _until(interruption: Awaitable[Any], work: Awaitable[None], error: Callable[[], Exception]) -> None:
    """Does the work, unless the interruption comes first: then the work is cancelled and the error raised."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(interruption)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if tasks[0].cancelled():
        raise error()
    tasks[0].result()
