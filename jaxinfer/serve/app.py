"""The table of routes, and the middleware around it."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from jaxinfer.serve.anthropic.messages import count_tokens, create_message
from jaxinfer.serve.anthropic.requests import CountTokensRequest, MessagesRequest
from jaxinfer.serve.body import Shape
from jaxinfer.serve.endpoint import Endpoint, Handler
from jaxinfer.serve.errors import HttpError, error_response
from jaxinfer.serve.middleware import RecordRequests, RequireKey
from jaxinfer.serve.openai.chat import create_chat_completion
from jaxinfer.serve.openai.completions import create_completion
from jaxinfer.serve.openai.requests import ChatRequest, CompletionRequest
from jaxinfer.serve.service import Service
from jaxinfer.serve.status import PAGE_FILES, StatusRoutes, page_route
from jaxinfer.serve.tokenization import DetokenizeRequest, TokenizeRequest, detokenize, tokenize

_POST_ROUTES: dict[str, tuple[type[Shape], Handler]] = {
    "/v1/chat/completions": (ChatRequest, create_chat_completion),
    "/v1/completions": (CompletionRequest, create_completion),
    "/v1/messages": (MessagesRequest, create_message),
    "/v1/messages/count_tokens": (CountTokensRequest, count_tokens),
    "/tokenize": (TokenizeRequest, tokenize),
    "/detokenize": (DetokenizeRequest, detokenize),
}


def create_app(service: Service) -> ASGIApp:
    status = StatusRoutes(service)
    routes = [
        *(Route(path, Endpoint(service, *route), methods=["POST"]) for path, route in _POST_ROUTES.items()),
        Route("/v1/models", status.models),
        Route("/v1/models/{name:path}", status.model),
        Route("/health", status.health),
        Route("/plan", status.plan),
        Route("/metrics", status.metrics),
        *(Route(path, page_route(*file)) for path, file in PAGE_FILES.items()),
    ]
    app: ASGIApp = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    if key := service.options.api_key:
        app = RequireKey(app, key, public_paths={"/health", *PAGE_FILES})
    # Outside the key, since a browser's preflight carries none.
    if origins := [origin.rstrip("/") for origin in service.options.allowed_origins]:
        app = CORSMiddleware(app, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return RecordRequests(app, service.metrics, {route.path for route in routes})


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"There is no route {request.method} {path[:100]}. POST goes to {', '.join(_POST_ROUTES)}."
    response = error_response(HttpError(error.status_code, message), path)
    response.headers.update(error.headers or {})
    return response
