"""Decides which models are loaded. They load in the order asked for, and the least recently used make room."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from jaxinfer.planner.fleet_plan import FleetPlan, PlannedModel
from jaxinfer.serve.errors import HttpError
from jaxinfer.serve.front.process import ModelProcess

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 5.0
"""After a model has waited this long for room, a busy one takes no more requests, and so becomes idle."""
RETRY_SECONDS = 10.0
"""A replica that failed to load is not tried again for this long, since each try may push out another model."""


@dataclass(eq=False)
class Model:
    planned: PlannedModel
    processes: dict[int, ModelProcess] = field(default_factory=dict)
    """By replica, until each has ended. While there is one, the model has its whole share."""
    failures: dict[int, tuple[float, str]] = field(default_factory=dict)
    """When and why a replica last failed to load."""
    users: int = 0
    last_used: float = 0.0
    is_draining: bool = False
    was_draining: bool = False
    loads: int = 0

    @property
    def is_stopping(self) -> bool:
        return any(process.is_stopping for process in self.processes.values())

    @property
    def state(self) -> str:
        if not self.processes or self.is_stopping:
            return "unloaded"
        return "loaded" if any(process.is_ready for process in self.processes.values()) else "loading"

    def startable(self) -> list[int]:
        absent = (index for index in range(len(self.planned.replicas)) if index not in self.processes)
        now = time.monotonic()
        return [index for index in absent if now - self.failures.get(index, (-math.inf,))[0] >= RETRY_SECONDS]


@dataclass(eq=False)
class _Waiter:
    model: Model
    since: float
    admitted: asyncio.Event = field(default_factory=asyncio.Event)


class Residency:
    """It is used from the event loop alone."""

    def __init__(self, plan: FleetPlan, start: Callable[[int, int], ModelProcess], idle_seconds: float | None) -> None:
        """`start` is given the numbers of a model and of its replica."""
        self.models = [Model(planned) for planned in plan.models]
        self.waiting: dict[_Waiter, None] = {}
        self._plan, self._start, self._idle_seconds = plan, start, idle_seconds
        self._is_closed = False

    @contextlib.asynccontextmanager
    async def using(self, model: Model) -> AsyncIterator[dict[int, ModelProcess]]:
        """The replicas that are ready, which stay loaded within the block."""
        waiter = _Waiter(model, time.monotonic())
        self.waiting[waiter] = None
        try:
            self.advance()
            await waiter.admitted.wait()
            yield await self._ready(model)
        finally:
            self.waiting.pop(waiter, None)
            if waiter.admitted.is_set():
                model.users, model.last_used = model.users - 1, time.monotonic()
            self.advance()

    def advance(self) -> None:
        """Does all that can be done now. It is called whenever something has changed, and as time passes."""
        if self._is_closed:
            return
        now = time.monotonic()
        for model in self.models:
            model.was_draining, model.is_draining = model.is_draining, False
            if self._idle_seconds and not model.users and now - model.last_used >= self._idle_seconds:
                self._unload(model, "it is idle", unless_awaited=True)
        is_blocked = False
        for waiter in list(self.waiting):
            model = waiter.model
            if model.is_stopping or (not model.processes and model.startable()):
                # No later model may take the room that is being made for this one.
                is_blocked = is_blocked or model.is_stopping or not self._make_room(model, now - waiter.since)
                if is_blocked:
                    continue
            # Joining a load delays nobody for long, and spares another.
            if not model.is_draining or model.state == "loading":
                self._admit(waiter)

    async def close(self) -> None:
        self._is_closed = True
        processes = [process for model in self.models for process in model.processes.values()]
        for process in processes:
            process.stop()
        await asyncio.gather(*(process.life for process in processes))

    def _make_room(self, model: Model, waited_seconds: float) -> bool:
        """Whether there is room already."""
        loaded = [each for each in self.models if each.processes]
        if self._fit([model, *loaded]):
            return True
        # The busy ones have the first claim to stay, and then those that were used last. One that has begun to drain
        # goes on, or two busy models would take turns at it for ever.
        loaded.sort(key=lambda each: (each.is_stopping, not each.users, each.was_draining, -each.last_used))
        staying = [model]
        leaving: list[Model] = []
        for each in loaded:
            (staying if self._fit([*staying, each]) and not each.is_stopping else leaving).append(each)
        if waited_seconds >= PATIENCE_SECONDS or not any(each.users for each in leaving):
            for each in leaving:
                each.is_draining = True
                if not each.users:
                    self._unload(each, f"{model.planned.name} needs the room")
        return False

    def _fit(self, models: Sequence[Model]) -> bool:
        return self._plan.has_room_for([model.planned for model in models])

    def _unload(self, model: Model, reason: str, *, unless_awaited: bool = False) -> None:
        if unless_awaited and any(waiter.model is model for waiter in self.waiting):
            return
        if model.processes and not model.is_stopping:
            logger.info("Unloading %s, since %s.", model.planned.name, reason)
            for process in model.processes.values():
                process.stop()

    def _admit(self, waiter: _Waiter) -> None:
        model = waiter.model
        for index in model.startable():
            process = model.processes[index] = self._start(self.models.index(model), index)
            model.loads += 1
            model.failures.pop(index, None)
            process.life.add_done_callback(partial(self._note_end, model, index))
        model.users, model.last_used = model.users + 1, time.monotonic()
        del self.waiting[waiter]
        waiter.admitted.set()

    async def _ready(self, model: Model) -> dict[int, ModelProcess]:
        while not (ready := {index: each for index, each in model.processes.items() if each.is_ready}):
            if not model.processes:
                _, reason = max(model.failures.values(), default=(0, f"{model.planned.name} has stopped."))
                raise HttpError(503, reason, code="model_unavailable")
            changes = [asyncio.ensure_future(each.settled.wait()) for each in model.processes.values()]
            try:
                await asyncio.wait(changes, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for change in changes:
                    change.cancel()
        return ready

    def _note_end(self, model: Model, index: int, _: object) -> None:
        process = model.processes.pop(index)
        if not process.has_loaded and not process.is_stopping:
            model.failures[index] = time.monotonic(), str(process.failure)
        self.advance()
