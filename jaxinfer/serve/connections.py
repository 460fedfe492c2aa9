"""Charges each connection, and all that it has buffered, to the pool, and turns away those that do not fit."""

import asyncio
import re
import time
from http import HTTPStatus
from typing import Any

import h11
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from jaxinfer.serve import costs, limits
from jaxinfer.serve.errors import HttpError, error_body, error_headers
from jaxinfer.serve.memory import MemoryPool
from jaxinfer.serve.wire import json_response
from jaxinfer.units import KIB

_WRITE_BYTES = 16 * KIB
# Up to here a connection may have the last of the pool, which is enough to ask for /health or to be refused in words.
_PLAIN_BYTES = 64 * KIB
_BUFFERS_MAY_FILL = 15 / 16
_IDLE_CONNECTIONS_KEPT = 64
_LINGER_SECONDS = 2
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class Connections:
    """Those of one server. It is used from the event loop alone."""

    def __init__(self, pool: MemoryPool) -> None:
        self.pool = pool
        self.open: set[Connection] = set()
        self._lingering: dict[asyncio.Transport, float] = {}
        self._refusals_seen = 0

    def sweep(self) -> None:
        """Ends what is overdue. If anyone was refused since the last sweep, clients that send nothing make room."""
        now = time.monotonic()
        for transport, since in list(self._lingering.items()):
            if now - since > _LINGER_SECONDS:
                self._drop(transport)
        is_short = self.pool.refusals > self._refusals_seen
        idle = []
        for connection in list(self.open):
            if connection.is_idle:
                idle.append(connection)
            elif is_short and connection.is_arriving and now - connection.last_heard > limits.STALLED_SENDER_SECONDS:
                connection.refuse(HttpError(503, "The request stalled while the server was full. Send it again."))
            if connection.head_awaited_since and now - connection.head_awaited_since > limits.BODY_TIMEOUT_SECONDS:
                connection.refuse(HttpError(408, f"No request arrived in {limits.BODY_TIMEOUT_SECONDS} seconds."))
        if is_short:
            for connection in sorted(idle, key=lambda each: each.last_heard)[:-_IDLE_CONNECTIONS_KEPT]:
                if now - connection.last_heard > limits.STALLED_SENDER_SECONDS:
                    connection.transport.close()
        self._refusals_seen = self.pool.refusals

    def see_off(self, transport: asyncio.Transport, reply: bytes) -> None:
        """Input is thrown away for a while, since a client that is still sending would otherwise miss the reply."""
        transport.set_protocol(asyncio.Protocol())
        transport.resume_reading()
        transport.write(reply)
        self._lingering[transport] = time.monotonic()
        if len(self._lingering) * costs.REFUSED_CONNECTION_BYTES > self.pool.refused_bytes:
            self._drop(next(iter(self._lingering)))

    def close(self) -> None:
        for transport in list(self._lingering):
            self._drop(transport)

    def _drop(self, transport: asyncio.Transport) -> None:
        del self._lingering[transport]
        transport.abort()


class Connection(H11Protocol):
    """uvicorn reads and parses before an app has any say, so a limit on what it holds has to be here."""

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        arguments["app_state"] = {"recount": self.recount}
        super().__init__(**arguments)
        self._all = connections
        self._held_bytes = 0
        self._head_bytes = 0
        self.last_heard = time.monotonic()
        self.head_awaited_since: float | None = self.last_heard

    @property
    def is_idle(self) -> bool:
        """Between requests, where a client expects that it may be closed."""
        return self.conn.their_state is h11.IDLE and self.head_awaited_since is None

    @property
    def is_arriving(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self.flow.read_paused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # A write waits until the kernel has all of the one before.
        self._all.open.add(self)
        self.recount()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._all.open.discard(self)
        self._all.pool.requests.give_back(self._held_bytes)
        self._held_bytes, self.head_awaited_since = 0, None
        # The connection is part of a cycle, and would keep its buffers until the next full collection.
        self.conn = h11.Connection(h11.SERVER)
        self._drop_unread_body()

    def data_received(self, data: bytes) -> None:
        self.last_heard = time.monotonic()
        if self.conn.their_state is h11.IDLE:
            self.head_awaited_since = self.head_awaited_since or self.last_heard
        super().data_received(data)

    def handle_events(self) -> None:
        if self.conn.their_state is h11.IDLE and _starts_with_huge_head(self.conn.trailing_data[0]):
            limit = f"{limits.MAX_HEADERS} headers and {limits.MAX_HEAD_BYTES} bytes"
            self.refuse(HttpError(431, f"The request's head is over the limit of {limit}."))
            return
        earlier = self.cycle
        super().handle_events()
        if self.cycle is not earlier:
            self.head_awaited_since = None
            text_bytes = len(self.scope["raw_path"]) + len(self.scope["query_string"])
            text_bytes += sum(len(name) + len(value) for name, value in self.headers)
            self._head_bytes = costs.COPIES_IN_TRANSIT * text_bytes + costs.HEADER_BYTES * len(self.headers)
        self.recount()

    def on_response_complete(self) -> None:
        self.last_heard = time.monotonic()
        self._drop_unread_body()
        super().on_response_complete()

    def recount(self) -> None:
        if self not in self._all.open:
            return
        buffered_bytes = len(self.conn.trailing_data[0]) + (len(self.cycle.body) if self.cycle else 0)
        needed_bytes = costs.CONNECTION_BYTES + self._head_bytes + costs.COPIES_IN_TRANSIT * buffered_bytes
        if self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY) or self.transport.get_write_buffer_size():
            needed_bytes += _WRITE_BYTES
        share, more_bytes = self._all.pool.requests, needed_bytes - self._held_bytes
        if more_bytes <= 0:
            share.give_back(-more_bytes)
        elif not share.try_take(more_bytes, 1.0 if needed_bytes <= _PLAIN_BYTES else _BUFFERS_MAY_FILL):
            self.refuse(self._all.pool.refusal(503))
            return
        self._held_bytes = needed_bytes

    def refuse(self, error: HttpError) -> None:
        """To uvicorn and the app, the client has hung up."""
        may_answer = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not self.transport.is_closing()
        path = None
        if self.conn.our_state is h11.SEND_RESPONSE and self.cycle:
            path = self.scope["path"]
            self.scope["state"]["refused_with"] = error.status
            self.headers.clear()
        self.connection_lost(ConnectionAbortedError())
        self._all.see_off(self.transport, _whole_reply(error, path) if may_answer else b"")

    def _drop_unread_body(self) -> None:
        if self.cycle:
            self.cycle.body = self.cycle.body[:0]


class PaceTransfers:
    """Keeps a connection's count true as its body is read, and gives it a reply in pieces small enough to count."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted_receive() -> Message:
            message = await receive()
            scope["state"]["recount"]()
            return message

        async def paced_send(message: Message) -> None:
            body = message.get("body", b"")
            last = max(0, len(body) - 1) // _WRITE_BYTES * _WRITE_BYTES
            for start in range(0, last, _WRITE_BYTES):
                await send({**message, "body": body[start : start + _WRITE_BYTES], "more_body": True})
            await send({**message, "body": body[last:]} if last else message)

        await self._app(scope, counted_receive, paced_send)


def _starts_with_huge_head(data: bytes) -> bool:
    """It is asked before parsing, which makes sixty times the size of a short header."""
    end = found.start() if (found := _END_OF_HEAD.search(data)) else len(data)
    return end > limits.MAX_HEAD_BYTES or data.count(b"\n", 0, end) > limits.MAX_HEADERS


def _whole_reply(error: HttpError, path: str | None) -> bytes:
    """Before the path is known, the body is one that the clients of both protocols can read."""
    body = error_body(error, path) if path else {"type": "error", **error_body(error, "")}
    response = json_response(body, error.status, {**error_headers(error), "connection": "close"})
    status_line = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode()
    return b"\r\n".join([status_line, *map(b": ".join, response.raw_headers), b"", response.body])
