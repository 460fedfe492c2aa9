"""Reads a request's body and parses it, within the limits on size, time and nesting."""

import asyncio
import json
from collections.abc import Callable
from typing import Annotated, Any, NoReturn, TypeVar

import numpy as np
import pydantic
from starlette.requests import Request

from jaxinfer.errors import RequestError
from jaxinfer.serve import limits
from jaxinfer.serve.errors import HttpError

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))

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


async def read_body(request: Request, reserve: Callable[[int], None]) -> bytes:
    """`reserve` is told the size so far, and may refuse it."""
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk))
                reserve(len(body) + len(chunk))
                body += chunk
    except TimeoutError:
        raise HttpError(408, f"The request's body did not arrive in {limits.BODY_TIMEOUT_SECONDS} seconds.") from None
    return bytes(body)


def parse_body(body: bytes, shape: type[ShapeT]) -> ShapeT:
    _check_structure(body)
    try:
        value = json.loads(body.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise RequestError("The request's body must be a JSON object.")
    return validate(value, shape)


def validate(value: Any, shape: type[ShapeT], where: str = "") -> ShapeT:
    try:
        return shape.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(filter(None, [where, *map(str, first["loc"])]))[:200]
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise HttpError(400, f"{param}: {problem[:500]}.", param=param) from None


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise HttpError(413, f"The request's body is larger than the limit of {limits.MAX_BODY_BYTES} bytes.")


def _check_structure(body: bytes) -> None:
    """Before parsing, since the parser recurses, and two bytes of `[]` become sixty of list."""
    if body.count(b"[") + body.count(b"{") <= limits.MAX_JSON_DEPTH:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    if len(brackets) > 2 * limits.MAX_JSON_CONTAINERS:
        raise RequestError(f"The request has more than {limits.MAX_JSON_CONTAINERS} JSON objects and arrays.")
    depth = np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0)
    if depth > limits.MAX_JSON_DEPTH:
        raise RequestError(f"The request's JSON is nested {depth} deep; the limit is {limits.MAX_JSON_DEPTH}.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")
