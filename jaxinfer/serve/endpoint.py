"""Carries a POST from its body to its last byte: parsing, the handler, streaming, errors, and clients that hang up."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jaxinfer.errors import EngineError
from jaxinfer.serve import costs, limits
from jaxinfer.serve.body import Shape, parse_body, read_body
from jaxinfer.serve.errors import HttpError, error_body, error_for_client, error_response
from jaxinfer.serve.exchange import Exchange
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import EventStream, Json, JsonParts, json_response

Handler = Callable[[Exchange, Any], Awaitable[Json | JsonParts | EventStream]]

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
                exchange.hold_bytes(costs.EXCHANGE_BYTES)
                await unless(self._answer(exchange, reply), self._stop())
        except ClientDisconnect:
            return
        except Exception as cause:
            error = error_for_client(cause, scope["path"])
        else:
            return
        await reply.fail(error)

    async def _stop(self) -> NoReturn:
        await self._service.stopping.wait()
        raise self._service.unavailable or EngineError("The server is shutting down.")

    async def _answer(self, exchange: Exchange, reply: "_Reply") -> None:
        if error := self._service.unavailable:
            raise EngineError(str(error))
        body = await read_body(reply.request, exchange.hold, takes_images=self._service.takes_images)
        exchange.expect_body(len(body))

        def complete(sent: Json, known: Collection[str]) -> Json:
            exchange.choose_model(sent.get("model"))
            return self._service.fields.completed(sent, known)

        async def respond() -> None:
            result = await self._handler(
                exchange, await exchange.in_thread(parse_body, body, self._shape, exchange.hold, complete)
            )
            if isinstance(result, EventStream):
                await reply.stream(result)
            elif isinstance(result, JsonParts):
                await reply.send_parts(result.parts)
            else:
                response = await exchange.in_thread(json_response, result)
                await response(reply.request.scope, reply.request.receive, reply.send)

        await unless(respond(), reply.hang_up(), exchange.watch_outputs())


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

    async def send_parts(self, parts: list[bytes]) -> None:
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, parts)))]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        for number, part in enumerate(parts, 1):
            await self.send({"type": "http.response.body", "body": part, "more_body": number < len(parts)})

    async def hang_up(self) -> NoReturn:
        """After the body, the only message left to receive is that the client has gone."""
        await self.request.receive()
        raise ClientDisconnect

    async def fail(self, error: HttpError) -> None:
        scope = self.request.scope
        if self._stream is None:
            await error_response(error, scope["path"])(scope, self.request.receive, self.send)
            return
        scope["late_status"] = error.status
        event = self._stream.on_failure(error_body(error, scope["path"]))
        self._stream = None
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


async def unless(work: Awaitable[None], *interruptions: Awaitable[NoReturn]) -> None:
    """Does the work, unless an interruption raises first: then the work is cancelled."""
    tasks = [asyncio.ensure_future(each) for each in (work, *interruptions)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    outcome = next(each for each in outcomes if not isinstance(each, asyncio.CancelledError))
    if outcome is not None:
        try:
            raise outcome
        finally:
            del outcome, outcomes, tasks, task  # In a cycle with the traceback, they would keep the request's memory.
