"""The front's own GET routes. None of them loads a model."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

import aiohttp
import psutil
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from jaxinfer.serve import metrics
from jaxinfer.serve.errors import HttpError
from jaxinfer.serve.front.fleet import Fleet
from jaxinfer.serve.front.process import ModelProcess
from jaxinfer.serve.front.proxy import QUICK
from jaxinfer.serve.front.residency import Model
from jaxinfer.serve.wire import Json, json_response


class FrontStatus:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def health(self, request: Request) -> Response:
        if self._fleet.is_draining:
            raise HttpError(503, "The server is shutting down.")
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._model(*each) for each in self._fleet.by_name.items()]})

    async def model(self, request: Request) -> Response:
        model = self._fleet.model_named(asked := request.path_params["name"])
        return json_response(self._model(asked if asked in self._fleet.by_name else model.planned.name, model))

    async def plan(self, request: Request) -> Response:
        return json_response(self._fleet.plan.to_json())

    async def metrics(self, request: Request) -> Response:
        """Every loaded replica's, labelled, and then the front's own."""
        ready = [
            ({"model": model.planned.name, "replica": str(index)}, process)
            for model in self._fleet.residency.models
            for index, process in model.processes.items()
            if process.is_ready
        ]
        texts = await asyncio.gather(*(self._scrape(process) for _, process in ready))
        joined: dict[str, Metric] = {}
        for (labels, _), text in zip(ready, texts, strict=True):
            for family in text_string_to_metric_families(text):
                own = joined.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                own.samples += [sample._replace(labels=sample.labels | labels) for sample in family.samples]
        body = generate_latest(_Families([*joined.values(), *self._own_metrics()]))
        return Response(body, headers={"content-type": metrics.CONTENT_TYPE})

    async def _scrape(self, process: ModelProcess) -> str:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._fleet.http.get(f"{process.url}/metrics", headers=process.headers, timeout=QUICK) as reply:
                return await reply.text() if reply.ok else ""
        return ""

    def _own_metrics(self) -> Iterator[Metric]:
        residency = self._fleet.residency
        loaded = GaugeMetricFamily("jaxinfer_replicas_loaded", "Replicas that take requests.", labels=["model"])
        loads = CounterMetricFamily("jaxinfer_model_loads", "Processes that were started.", labels=["model"])
        waiting = GaugeMetricFamily("jaxinfer_requests_awaiting_room", "For their model to load.", labels=["model"])
        for model in residency.models:
            name = [model.planned.name]
            loaded.add_metric(name, sum(process.is_ready for process in model.processes.values()))
            loads.add_metric(name, model.loads)
            waiting.add_metric(name, sum(waiter.model is model for waiter in residency.waiting))
        yield from (loaded, loads, waiting)
        resident_bytes = psutil.Process().memory_info().rss
        yield GaugeMetricFamily("jaxinfer_front_resident_memory_bytes", "The front process's.", value=resident_bytes)

    def _model(self, name: str, model: Model) -> Json:
        plans = [replica.plan for replica in model.planned.replicas]
        return {
            "id": name,
            "object": "model",
            "created": self._fleet.started_at,
            "owned_by": "jaxinfer",
            "max_model_len": min(plan["max_model_len"] for plan in plans),
            "takes_images": model.planned.takes_images,
            **({"parent": model.planned.name} if name in plans[0]["adapters"] else {}),
            "root": model.planned.name,
            "task": plans[0]["task"],
            "state": model.state,
        }


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
