"""Which adapter a request means, and which slot holds it."""

import os
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from jaxinfer.engine.lora_request import LoRARequest
from jaxinfer.errors import CheckpointError, RequestError, UsageError
from jaxinfer.formats.peft import Adapter
from jaxinfer.models.adapters import AdapterSlots
from jaxinfer.models.additions import open_adapter_for
from jaxinfer.models.description import ModelDescription

if TYPE_CHECKING:
    from jaxinfer.engine.request import Request


def find_adapter(model: ModelDescription, asked: LoRARequest | None, download_dir: str | None) -> Adapter | None:
    """It reads headers, so it blocks."""
    slots = model.adapters
    if asked is None:
        return slots.held.get(0) if slots else None
    if not isinstance(asked, LoRARequest):
        raise RequestError(f"lora_request must be a jaxinfer.LoRARequest; got a {type(asked).__name__}.")
    if slots and asked.lora_name in slots.names:
        return slots.held[slots.names[asked.lora_name]]
    if slots is None or not slots.spare:
        loaded = f"These are: {', '.join(slots.names)}." if slots and slots.names else "Load with enable_lora=True."
        raise RequestError(f"The adapter {asked.lora_name!r:.80} is not loaded. {loaded}")
    if not asked.lora_path:
        raise RequestError(f"The adapter {asked.lora_name!r:.80} needs a lora_path.")
    try:
        adapter = open_adapter_for(model, os.fspath(asked.lora_path), download_dir)
        slots.check(adapter, model.checkpoint.name, slots.spare_rank)
    except (CheckpointError, UsageError) as error:
        raise RequestError(str(error)) from None
    return adapter


class AdapterQueue:
    """Holds each request back until its adapter is in a slot. They go in order, so that none waits for ever."""

    def __init__(self, slots: AdapterSlots, reload: Callable[[dict[int, Adapter]], None]) -> None:
        self._held, self._reload = dict(slots.held), reload
        self._slot_of = {adapter.identity: slot for slot, adapter in slots.held.items()}
        self._spare = dict.fromkeys(slots.spare)
        """The least recently used is first."""
        self._users = Counter[int]()
        self.waiting: dict[Request, Adapter] = {}

    def admit(self, request: "Request") -> bool:
        """Whether it has its slot at once."""
        adapter = request.adapter
        if adapter is None:
            return True
        if self.waiting or adapter.identity not in self._slot_of:
            self.waiting[request] = adapter
            return False
        self._take(request, adapter)
        return True

    def release(self, request: "Request") -> None:
        if self.waiting.pop(request, None) is None and request.adapter_slot:
            self._users[request.adapter_slot] -= 1

    @property
    def can_advance(self) -> bool:
        first = next(iter(self.waiting.values()), None)
        return first is not None and (first.identity in self._slot_of or self._idle_slot() is not None)

    def advance(self) -> list[tuple["Request", RequestError | None]]:
        """The requests that now have a slot, or an error. No step may be in flight."""
        settled: list[tuple[Request, RequestError | None]] = []
        is_changed = False
        while self.can_advance:
            request, adapter = next(iter(self.waiting.items()))
            del self.waiting[request]
            try:
                if adapter.identity not in self._slot_of:
                    self._put(adapter.in_memory())
                    is_changed = True
            except CheckpointError as error:
                settled.append((request, RequestError(str(error))))
            else:
                self._take(request, adapter)
                settled.append((request, None))
        if is_changed:
            self._reload(self._held)
        return settled

    def _idle_slot(self) -> int | None:
        return next((slot for slot in self._spare if not self._users[slot]), None)

    def _put(self, adapter: Adapter) -> None:
        slot = self._idle_slot()
        assert slot is not None
        self._held[slot] = adapter
        self._slot_of = {each.identity: number for number, each in self._held.items()}

    def _take(self, request: "Request", adapter: Adapter) -> None:
        request.adapter_slot = slot = self._slot_of[adapter.identity]
        self._users[slot] += 1
        if slot in self._spare:
            self._spare[slot] = self._spare.pop(slot)
