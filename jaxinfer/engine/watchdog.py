"""Notices when the engine's thread has been inside one step for too long."""

import os
import threading
from collections.abc import Callable

from jaxinfer.errors import EngineError, UsageError
from jaxinfer.planner.layout import Layout

TIMEOUT_VARIABLE = "JAXINFER_STEP_TIMEOUT"

_RESIDENT_GPU_SECONDS = 300
_OTHER_SECONDS = 1800
_CHECKS = 10


def step_timeout_seconds(layout: Layout) -> float:
    """0 for none. Slow is not stuck: a first compile, or a step that reads its weights from disk, takes minutes."""
    typed = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    if not typed:
        is_resident = all(placement.tier == "device" for placement in layout.placements)
        return _RESIDENT_GPU_SECONDS if layout.platform == "cuda" and is_resident else _OTHER_SECONDS
    try:
        if 0 <= (seconds := float(typed)) <= threading.TIMEOUT_MAX:
            return seconds
    except ValueError:
        pass
    raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds, or 0 for no limit; got {typed!r:.80}.")


class Watchdog:
    """Times whatever runs inside `with`."""

    def __init__(self, limit_seconds: float, on_stuck: Callable[[EngineError], None]) -> None:
        self._limit_seconds = limit_seconds
        self._on_stuck = on_stuck
        self._work: object | None = None
        self._stopped = threading.Event()
        if limit_seconds:
            threading.Thread(target=self._watch, name="jaxinfer-watchdog", daemon=True).start()

    def __enter__(self) -> None:
        self._work = object()

    def __exit__(self, *exception: object) -> None:
        self._work = None

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        # Counting checks, and not reading a clock, forgives a process that was suspended.
        seen, checks = None, 0
        while checks < _CHECKS:
            if self._stopped.wait(self._limit_seconds / _CHECKS):
                return
            work = self._work
            seen, checks = work, checks + 1 if work is not None and work is seen else 0
        self._on_stuck(
            EngineError(
                f"A step has not finished in {self._limit_seconds:g} seconds, so the engine has stopped. A device or "
                f"another host may be lost. If steps are only slow, raise {TIMEOUT_VARIABLE}."
            )
        )
