"""What all of the front's requests share: the models by name, the client that reaches them, and the pool of memory."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

import aiohttp

from jaxinfer.options import ServerOptions
from jaxinfer.planner.fleet_plan import FleetPlan
from jaxinfer.serve.errors import unknown_model
from jaxinfer.serve.front.affinity import Affinity
from jaxinfer.serve.front.process import Job, ModelProcess
from jaxinfer.serve.front.residency import Model, Residency
from jaxinfer.serve.memory import MemoryPool

logger = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self,
        plan: FleetPlan,
        jobs: Sequence[Job],
        command: list[str],
        options: ServerOptions,
        idle_seconds: float | None,
    ) -> None:
        """`command` starts a process that does a job. There is one job for each model."""
        self.plan, self.options = plan, options
        self.residency = Residency(plan, self._start, idle_seconds)
        self.by_name = {
            name: model
            for job, model in zip(jobs, self.residency.models, strict=True)
            for name in (*job.server.served_model_name, *dict(job.engine.lora_modules))
        }
        self.model_names: tuple[str, ...] = (", ".join(model.name for model in plan.models),)
        """For the line that says what is served."""
        self.takes_images = any(model.takes_images for model in plan.models)
        self.started_at = int(time.time())
        self.memory = MemoryPool(plan.request_bytes)
        self.affinity = Affinity()
        self.large_work = ThreadPoolExecutor(1, "jaxinfer-large-request")
        self.open_requests = 0
        self.is_draining = False
        self.stopping = asyncio.Event()
        self._jobs, self._command = jobs, command

    @cached_property
    def http(self) -> aiohttp.ClientSession:
        """A connection is never used again, so none can have been closed by the other end. Replies take any time."""
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=8 << 10)

    def model_named(self, name: object) -> Model:
        """With no name, or with one model, it is the first."""
        models = self.residency.models
        if not name or len(models) == 1:
            return models[0]
        if not isinstance(name, str) or name not in self.by_name:
            raise unknown_model(name, self.by_name)
        return self.by_name[name]

    def close(self) -> None:
        self.large_work.shutdown(wait=False, cancel_futures=True)

    def _start(self, number: int, index: int) -> ModelProcess:
        planned = self.plan.models[number]
        label = f"{planned.name} #{index}" if len(planned.replicas) > 1 else planned.name
        logger.info("Loading %s.", label)
        replica = planned.replicas[index]
        # With one seed, every process would draw the same samples. Dummy weights come from it too, and must agree.
        if (seed := replica.options.seed) is not None and replica.options.load_format != "dummy":
            replica = replace(
                replica, options=replace(replica.options, seed=seed ^ self.residency.models[number].loads)
            )
        return ModelProcess(label, self._command, self._jobs[number], replica, self.http)
