"""The GET routes: health, models, the plan, metrics and the web page."""

from collections.abc import Awaitable, Callable
from importlib import resources

from starlette.requests import Request
from starlette.responses import Response

from jaxinfer.serve import metrics
from jaxinfer.serve.errors import as_http_error, error_response
from jaxinfer.serve.service import Service
from jaxinfer.serve.wire import Json, json_response

_PAGE_FOLDER = resources.files(__package__) / "page"
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/static/style.css": ("style.css", "text/css"),
    "/static/icon.svg": ("icon.svg", "image/svg+xml"),
    **{
        f"/static/{file.name}": (file.name, "text/javascript")
        for file in _PAGE_FOLDER.iterdir()
        if file.name.endswith(".js")
    },
}
_PAGE_HEADERS = {
    # Even if model output got into the page as markup, it could run nothing and fetch nothing from elsewhere.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class StatusRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def health(self, request: Request) -> Response:
        if error := self._service.unavailable:
            return error_response(as_http_error(error), request.url.path)
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        names = *self._service.model_names, *self._service.adapter_names
        return json_response({"object": "list", "data": list(map(self._model, names))})

    async def model(self, request: Request) -> Response:
        """Without adapters, any name means the one model that is served."""
        names, asked = self._service.model_names, request.path_params["name"]
        name = self._service.adapter_named(asked) or (asked if asked in names else names[0])
        return json_response(self._model(name))

    async def plan(self, request: Request) -> Response:
        return json_response(self._service.llm.plan.to_json())

    async def metrics(self, request: Request) -> Response:
        return Response(self._service.metrics.render(), headers={"content-type": metrics.CONTENT_TYPE})

    def _model(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._service.started_at,
            "owned_by": "jaxinfer",
            "max_model_len": self._service.llm.max_model_len,
            "takes_images": self._service.takes_images,
            **({"parent": self._service.model_names[0]} if name in self._service.adapter_names else {}),
        }


def page_route(file_name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (_PAGE_FOLDER / file_name).read_bytes()

    async def send_file(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    return send_file
