"""What surrounds every route: the API key, and one line in the log."""

import hmac
import logging
import time
from collections.abc import Collection
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.serve.errors import HttpError, error_response
from jaxinfer.serve.exchange import Usage
from jaxinfer.serve.metrics import Metrics

access_log = logging.getLogger("jaxinfer.serve.access")

CLIENT_CLOSED = 499  # nginx's status for a client that hung up
_POLLED = ("/health", "/metrics")


class RequireKey:
    def __init__(self, app: ASGIApp, key: str, public_paths: Collection[str]) -> None:
        self._app = app
        self._key = key.encode(errors="surrogateescape")
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._public_paths or any(self._is_key(*header) for header in scope["headers"]):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        await error_response(HttpError(401, message, code="invalid_api_key"), scope["path"])(scope, receive, send)

    def _is_key(self, name: bytes, value: bytes) -> bool:
        if name == b"authorization":
            scheme, _, credentials = value.partition(b" ")
            return scheme.lower() == b"bearer" and hmac.compare_digest(credentials.strip(), self._key)
        return name == b"x-api-key" and hmac.compare_digest(value, self._key)


class RecordRequests:
    """Nothing that a client wrote is recorded but the method and the path, and those escaped."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        status, is_complete = CLIENT_CLOSED, False

        async def watch(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            outcome = scope.get("late_status", status) if is_complete else CLIENT_CLOSED
            self._record(scope, scope["state"].get("refused_with", outcome), time.monotonic() - started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        path = scope["path"]
        self._metrics.responses.labels(path if path in self._routes else "other", status).inc()
        client = scope["client"][0] if scope.get("client") else "-"
        line = f"{client} {quote(scope['method'][:16])} {quote(path[:100], errors='replace')} {status} {seconds:.2f}s"
        usage: Usage | None = scope.get("usage")
        if usage and usage.prompt_tokens:
            line += f" prompt={usage.prompt_tokens} cached={usage.cached_tokens} output={usage.completion_tokens}"
        if usage and usage.seconds_to_first_token is not None:
            line += f" first_token={usage.seconds_to_first_token:.2f}s"
            self._metrics.request_duration.observe(seconds)
        access_log.log(logging.DEBUG if path in _POLLED and status == 200 else logging.INFO, "%s", line)
