"""The bytes of replies: JSON bodies and server-sent events."""

import json
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, NamedTuple

from starlette.responses import Response

Json = dict[str, Any]

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

# ASCII only: some clients' line readers also break at U+2028 and U+0085.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, media_type="application/json")


def json_bytes(body: Any) -> bytes:
    return _encode(body).encode()


def data_event(body: Json) -> bytes:
    return f"data: {_encode(body)}\n\n".encode()


def named_event(body: Json) -> bytes:
    return f"event: {body['type']}\n".encode() + data_event(body)


class JsonParts(NamedTuple):
    """A body that is already encoded. Joining it would take as much memory again."""

    parts: list[bytes]


class EventStream(NamedTuple):
    events: AsyncGenerator[bytes, None]
    on_silence: Callable[[], bytes] = lambda: KEEP_ALIVE_COMMENT
    """Makes a keep-alive. Agents time the gaps between the events that they parse, and a comment is not one."""
    on_failure: Callable[[Json], bytes] = data_event
    """Makes the last event from an error's body."""
