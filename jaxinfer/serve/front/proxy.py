"""Passes a request on to the process of its model, and the reply back as it comes."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote

import aiohttp
from pydantic import ConfigDict
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from jaxinfer.serve import costs, limits
from jaxinfer.serve.body import Shape, parse_body, read_body
from jaxinfer.serve.endpoint import unless
from jaxinfer.serve.errors import HttpError, error_body, error_for_client, error_response
from jaxinfer.serve.front.affinity import prefix_keys
from jaxinfer.serve.front.fleet import Fleet
from jaxinfer.serve.front.process import ModelProcess
from jaxinfer.serve.front.residency import Model
from jaxinfer.serve.memory import Hold
from jaxinfer.serve.responses.store import response_id_of
from jaxinfer.serve.wire import data_event, named_event
from jaxinfer.units import KIB

logger = logging.getLogger(__name__)

# A request's tasks, and the client's connection with its buffers.
_FORWARDING_BYTES = 64 * KIB
# The prompt as JSON, in which a character may take three times its bytes, as text and encoded.
_COPIES_TO_HASH = 6
_PASSED_HEADERS = ("content-type", "content-length", "cache-control", "x-accel-buffering", "retry-after")
_SECONDS_TO_LEARN_WHY = 3
QUICK = aiohttp.ClientTimeout(total=3)
"""For a question that a process answers at once, unless it is stuck."""


class _AnyBody(Shape):
    model_config = ConfigDict(extra="allow")


class _Destination(NamedTuple):
    model: Model
    keys: list[bytes]
    response_id: str | None
    """A stored response that the request refers to. Only the replica that made it has it."""


class Proxy:
    """An ASGI app. A client that hangs up ends the request in the model's process too."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fleet, reply = self._fleet, _Reply(Request(scope, receive), send)
        hold = Hold(fleet.memory)
        fleet.open_requests += 1
        try:
            if fleet.is_draining:
                raise HttpError(503, "The server is shutting down.")
            if fleet.open_requests > limits.MAX_OPEN_SEQUENCES:
                raise fleet.memory.refusal()
            hold.take(_FORWARDING_BYTES, "its connections")
            await unless(self._answer(reply, hold), self._stop())
        except ClientDisconnect:
            return
        except Exception as cause:
            error = error_for_client(cause, scope["path"])
        else:
            return
        finally:
            fleet.open_requests -= 1
            hold.release()
        await reply.fail(error)

    async def _stop(self) -> NoReturn:
        await self._fleet.stopping.wait()
        raise HttpError(503, "The server is shutting down.")

    async def _answer(self, reply: "_Reply", hold: Hold) -> None:
        request, fleet = reply.request, self._fleet
        body = bytes(await read_body(request, hold, takes_images=fleet.takes_images))
        if request.method != "POST":
            await unless(self._retrieve(reply), reply.hang_up())
            return
        if len(body) > limits.LARGE_BODY_BYTES:
            destination = await asyncio.get_running_loop().run_in_executor(fleet.large_work, self._route, body, hold)
        else:
            destination = self._route(body, hold)
        await unless(self._forward(reply, body, destination), reply.hang_up())

    def _route(self, body: bytes, hold: Hold) -> _Destination:
        """Only the body itself is kept, so the rest is given back."""
        with hold.kept():
            kept_bytes = hold.nbytes - (costs.COPIES_IN_TRANSIT - 1) * len(body)
            fields = parse_body(bytearray(body), _AnyBody, hold).model_extra or {}
            hold.take(len(body), "its body")
            destination = _Destination(model := self._fleet.model_named(fields.get("model")), [], None)
            if len(model.planned.replicas) > 1:
                hold.take(len(body) * (2 if body.isascii() else _COPIES_TO_HASH), "its prompt")
                generates = model.planned.replicas[0].plan["task"] == "generate"
                destination = _Destination(model, prefix_keys(fields) if generates else [], _stored_id(fields))
            hold.give_back(hold.nbytes - kept_bytes)
            return destination

    async def _forward(self, reply: "_Reply", body: bytes, destination: _Destination) -> None:
        fleet, (model, keys, response_id) = self._fleet, destination
        async with fleet.residency.using(model) as ready:
            process = await self._holder(ready.values(), response_id) if response_id else None
            if process is None:
                counts = {index: each.open_requests for index, each in ready.items()}
                process = ready[fleet.affinity.choose(model.planned.name, keys, counts)]
            await self._relay(reply, process, body)

    async def _retrieve(self, reply: "_Reply") -> None:
        """No model is loaded for this, since a stored response ends with its process."""
        models, response_id = self._fleet.residency.models, reply.request.path_params["id"]
        ready = [each for model in models for each in model.processes.values() if each.is_ready]
        if (process := await self._holder(ready, response_id)) is None:
            raise HttpError(404, f"There is no stored response {response_id!r:.80}. Its model may have been unloaded.")
        await self._relay(reply, process, b"")

    async def _holder(self, processes: Iterable[ModelProcess], response_id: str) -> ModelProcess | None:
        for process in processes:
            url = f"{process.url}/v1/responses/{quote(response_id[:80], safe='', errors='replace')}"
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with self._fleet.http.get(url, headers=process.headers, timeout=QUICK) as response:
                    if response.ok:
                        return process
        return None

    async def _relay(self, reply: "_Reply", process: ModelProcess, body: bytes) -> None:
        request = reply.request
        url, query = process.url + quote(request.scope["path"]), request.query_params.multi_items()
        process.open_requests += 1
        try:
            call = self._fleet.http.request(
                request.method, url, params=query, data=body, headers=process.headers, allow_redirects=False
            )
            async with call as response:
                await reply.pass_on(response)
        except aiohttp.ClientError:
            await asyncio.wait([process.life], timeout=_SECONDS_TO_LEARN_WHY)
            reason = process.failure or f"{process.label} closed the connection."
            raise HttpError(503, f"{reason} Send the request again.", code="model_unavailable") from None
        finally:
            process.open_requests -= 1


class _Reply:
    def __init__(self, request: Request, send: Send) -> None:
        self.request, self._send = request, send
        self._media_type: str | None = None

    async def pass_on(self, response: aiohttp.ClientResponse) -> None:
        passed = [(name, response.headers[name]) for name in _PASSED_HEADERS if name in response.headers]
        headers = [(name.encode(), value.encode()) for name, value in passed]
        self._media_type = response.content_type
        await self._send({"type": "http.response.start", "status": response.status, "headers": headers})
        async for piece in response.content.iter_any():
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        await self._send({"type": "http.response.body"})

    async def hang_up(self) -> NoReturn:
        await self.request.receive()
        raise ClientDisconnect

    async def fail(self, error: HttpError) -> None:
        """A body that is not a stream is left short, and the connection then closes."""
        scope, path = self.request.scope, self.request.scope["path"]
        logger.info("%s %s %d", scope["method"], quote(path[:100], errors="replace"), error.status)
        if self._media_type is None:
            await error_response(error, path)(scope, self.request.receive, self._send)
        elif self._media_type == "text/event-stream":
            body = error_body(error, path)
            if path == "/v1/responses":
                body |= {"type": "error", "code": error.code, "message": str(error), "param": None}
            event = named_event(body) if "type" in body else data_event(body)
            await self._send({"type": "http.response.body", "body": event})


def _stored_id(fields: dict[str, Any]) -> str | None:
    if isinstance(previous := fields.get("previous_response_id"), str):
        return previous
    items = fields.get("input")
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict) and "role" not in item and item.get("type", "item_reference") == "item_reference":
            return response_id_of(str(item.get("id")))
    return None
