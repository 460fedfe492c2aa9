"""Counts the bytes on virtual devices, so that a rehearsal on the CPU runs out of memory where a GPU would."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from jaxinfer.errors import EngineError
from jaxinfer.runtime.group import DeviceGroup
from jaxinfer.runtime.rig import Rig
from jaxinfer.units import format_bytes


class Ledger:
    """The devices of a group hold equal pieces, so there is one count per group. Other groups are not counted."""

    def __init__(self, groups: Sequence[DeviceGroup], budget_bytes: Sequence[int]) -> None:
        budgets = iter(budget_bytes)
        self._budget_bytes = {group: min(next(budgets) for _ in range(group.size)) for group in groups}
        self._held_bytes = dict.fromkeys(groups, 0)
        self.peak_bytes = dict.fromkeys(groups, 0)
        self._lock = threading.RLock()

    @classmethod
    def of(cls, rig: Rig) -> "Ledger":
        budget_bytes = rig.layout.device_budget_bytes
        return cls(rig.groups, budget_bytes) if budget_bytes and rig.layout.platform == "cpu" else cls((), ())

    def track(self, group: DeviceGroup, arrays: Any) -> None:
        """Counts each array for as long as it lives."""
        if group in self._held_bytes:
            for array in jax.tree.leaves(arrays):
                piece_bytes = array.addressable_data(0).nbytes
                weakref.finalize(array, self.hold, group, -piece_bytes)
                self.hold(group, piece_bytes)

    def hold(self, group: DeviceGroup, change_bytes: int) -> None:
        if group not in self._held_bytes:
            return
        with self._lock:
            self._held_bytes[group] = held_bytes = self._held_bytes[group] + change_bytes
            self.peak_bytes[group] = max(self.peak_bytes[group], held_bytes)
        if change_bytes > 0 and held_bytes > self._budget_bytes[group]:
            raise EngineError(
                f"A virtual device ran out of memory: it holds {format_bytes(held_bytes)} of a budget of "
                f"{format_bytes(self._budget_bytes[group])}. The plan was wrong; please report it."
            )

    def counts(self, group: DeviceGroup) -> bool:
        return group in self._held_bytes
