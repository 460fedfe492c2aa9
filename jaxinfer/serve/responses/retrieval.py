"""GET and DELETE /v1/responses/{id}, and GET /v1/responses/{id}/input_items."""

from collections.abc import AsyncIterator
from typing import Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from jaxinfer.serve.body import Shape, validate
from jaxinfer.serve.errors import HttpError
from jaxinfer.serve.exchange import Exchange
from jaxinfer.serve.responses.store import ResponseStore, to_bytes
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import json_response

_CHUNK_BYTES = 16 << 10


class RetrievalQuery(Shape):
    stream: bool = False


class PageQuery(Shape):
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


class StoredResponseRoutes:
    def __init__(self, service: Service, store: ResponseStore) -> None:
        self._service = service
        self._store = store

    async def response(self, request: Request) -> Response:
        response_id = request.path_params["id"]
        if request.method == "DELETE":
            self._store.delete(response_id)
            return json_response({"id": response_id, "object": "response", "deleted": True})
        stored = self._store.get(response_id)
        if validate(dict(request.query_params), RetrievalQuery).stream:
            raise HttpError(400, "stream is not supported for a stored response. Retrieve it whole.", param="stream")
        return _StoredJson(self._service, [stored.json])

    async def input_items(self, request: Request) -> Response:
        query = validate(dict(request.query_params), PageQuery)
        items = self._store.get(request.path_params["id"]).inputs[:: 1 if query.order == "asc" else -1]
        ids = [item.id for item in items]
        if query.after is not None and query.after not in ids:
            raise HttpError(404, f"The response has no input item {query.after!r:.80}.", param="after")
        start = 0 if query.after is None else ids.index(query.after) + 1
        page = items[start : start + query.limit]
        ends = {"first_id": page[0].id if page else "", "last_id": page[-1].id if page else ""}
        head = to_bytes({"object": "list", **ends, "has_more": start + len(page) < len(items)})
        data = [part for item in page for part in (b",", item.json)][1:]
        return _StoredJson(self._service, [head.removesuffix(b"}") + b',"data":[', *data, b"]}"])


class _StoredJson(StreamingResponse):
    """It goes at the client's pace, and counts against the pool meanwhile, since the store may drop it."""

    def __init__(self, service: Service, parts: list[bytes]) -> None:
        self._service = service
        self._nbytes = sum(map(len, parts))
        super().__init__(_chunks(parts), headers={"content-length": str(self._nbytes)}, media_type="application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Exchange(self._service) as exchange:
            exchange.hold_bytes(self._nbytes, "its reply")
            await super().__call__(scope, receive, send)


async def _chunks(parts: list[bytes]) -> AsyncIterator[bytes]:
    for part in parts:
        for start in range(0, len(part), _CHUNK_BYTES):
            yield part[start : start + _CHUNK_BYTES]
