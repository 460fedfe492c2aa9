"""Turns an exception into a status, and a body in the shape that the caller's protocol expects."""

import logging
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

from jaxinfer.errors import EngineError, JaxinferError, UsageError
from jaxinfer.serve.wire import json_response

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}

logger = logging.getLogger(__name__)


class HttpError(JaxinferError):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


def unknown_model(name: object, known: Iterable[str]) -> HttpError:
    message = f"There is no model {name!r:.100}. This server has {', '.join(known)}."
    return HttpError(404, message, code="model_not_found", param="model")


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, JaxinferError):
        status = 400 if isinstance(error, UsageError) else 503 if isinstance(error, EngineError) else 500
        return HttpError(status, str(error))
    return HttpError(500, "The server failed on this request. Its log has the details.")


def speaks_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")


def error_body(error: HttpError, path: str) -> dict[str, Any]:
    if speaks_anthropic(path):
        kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_headers(error: HttpError) -> dict[str, str]:
    return _HEADERS.get(error.status, {})


def error_response(error: HttpError, path: str) -> Response:
    return json_response(error_body(error, path), error.status, error_headers(error))


def error_for_client(cause: Exception, path: str) -> HttpError:
    """Also logs a failure that is not one of our own errors."""
    if not isinstance(cause, JaxinferError):
        logger.error("A request to %s failed", path, exc_info=cause)
    error = as_http_error(cause)
    # Its frames hold all of the request, and a client that reads nothing would keep them.
    error.__traceback__ = error.__context__ = None
    return error
