"""Reads a request's body and parses it, within the limits on size, time and nesting."""

import asyncio
import json
import math
from collections.abc import Callable, Collection
from typing import Annotated, Any, NoReturn, TypeVar

import numpy as np
import pydantic
from starlette.requests import Request

from jaxinfer.errors import RequestError
from jaxinfer.serve import costs, limits
from jaxinfer.serve.errors import HttpError
from jaxinfer.serve.memory import Hold
from jaxinfer.serve.wire import Json

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_SCANNED_FROM_BYTES = 4096

Messages = Annotated[list[Any], pydantic.Field(min_length=1, max_length=limits.MAX_MESSAGES)]
Tools = Annotated[list[Any], pydantic.Field(max_length=limits.MAX_TOOLS)]
TokenIds = Annotated[list[pydantic.StrictInt], pydantic.Field(fail_fast=True)]


class Shape(pydantic.BaseModel):
    """A JSON object of a protocol. Unknown fields are ignored, and null means absent."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


ShapeT = TypeVar("ShapeT", bound=Shape)


async def read_body(request: Request, hold: Hold, *, takes_images: bool = False) -> bytearray:
    """Memory is taken as the body arrives, so that promising one costs nothing."""
    most_bytes = limits.MAX_BODY_BYTES_WITH_IMAGES if takes_images else limits.MAX_BODY_BYTES
    _check_size(int(request.headers.get("content-length", 0)), most_bytes)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk), most_bytes)
                hold.take(costs.COPIES_IN_TRANSIT * len(chunk), "its body")
                body += chunk
    except TimeoutError:
        raise HttpError(408, f"The request's body did not arrive in {limits.BODY_TIMEOUT_SECONDS} seconds.") from None
    return body


def parse_body(
    body: bytearray, shape: type[ShapeT], hold: Hold, complete: Callable[[Json, Collection[str]], Json] | None = None
) -> ShapeT:
    """Empties the body, and holds memory for what it has become instead."""
    with hold.briefly(costs.parsing_bytes(body), "its JSON"):
        hold.take(costs.parsed_bytes(body, _checked_structure(body, hold)), "its JSON")
        try:
            value = json.loads(body.decode("utf-8-sig"), parse_constant=_refuse_constant, parse_float=_finite)
        except ValueError as error:
            raise RequestError(f"The request's body is not valid JSON in UTF-8: {error}") from None
        hold.give_back(costs.COPIES_IN_TRANSIT * len(body))
        body.clear()
        if not isinstance(value, dict):
            raise RequestError("The request's body must be a JSON object.")
        return validate(complete(value, shape.model_fields) if complete else value, shape)


def validate(value: Any, shape: type[ShapeT], where: str = "") -> ShapeT:
    try:
        return shape.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(filter(None, [where, *map(str, first["loc"])]))[:200]
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise HttpError(400, f"{param}: {problem[:500]}.", param=param) from None


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise HttpError(413, f"The request's body is larger than the limit of {most_bytes} bytes.")


def _checked_structure(body: bytearray, hold: Hold) -> bytes | None:
    """The punctuation outside strings. It comes before parsing, which recurses and makes sixty bytes of `[]`."""
    if len(body) < _SCANNED_FROM_BYTES and body.count(b"[") + body.count(b"{") <= limits.MAX_JSON_DEPTH:
        return None
    with hold.briefly(len(body), "its JSON"):
        marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    with hold.briefly(costs.COPIES_TO_SCAN * len(marks), "its JSON"):
        is_quote = marks == ord('"')
        structure = marks[~np.logical_xor.accumulate(is_quote) | is_quote].tobytes()
        _check_nesting(np.frombuffer(structure.translate(None, b'",:'), np.uint8))
    return structure


def _check_nesting(brackets: np.ndarray) -> None:
    if len(brackets) > 2 * limits.MAX_JSON_CONTAINERS:
        raise RequestError(f"The request has more than {limits.MAX_JSON_CONTAINERS} JSON objects and arrays.")
    depth = np.where(np.isin(brackets, list(b"[{")), np.int8(1), np.int8(-1)).cumsum(dtype=np.int32).max(initial=0)
    if depth > limits.MAX_JSON_DEPTH:
        raise RequestError(f"The request's JSON is nested {depth} deep; the limit is {limits.MAX_JSON_DEPTH}.")


def _finite(number: str) -> float:
    if math.isinf(value := float(number)):
        raise ValueError(f"{number[:20]} is too large a number")
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
