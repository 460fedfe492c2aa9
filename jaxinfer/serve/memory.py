"""The pool of host memory that the plan gives to requests, and who holds how much of it."""

import contextlib
import gc
import threading
from collections.abc import Iterator

import psutil

from jaxinfer.runtime.host_memory import return_freed_memory
from jaxinfer.serve.errors import HttpError
from jaxinfer.units import MIB, format_bytes

_STORED_SHARE = 1 / 8
_REFUSED_SHARE = 1 / 32
# Whoever holds more must leave more. So a small request gets in beside large ones, and /health beside small ones.
_SMALL_HOLD_BYTES = 1.5 * MIB
_LARGE_MAY_FILL = 13 / 16
_SMALL_MAY_FILL = 15 / 16
_CONNECTIONS_BYTES = MIB // 2
_MODEST_SHARE = 1 / 16
_GARBAGE_SHARE = 1 / 16


class Share:
    """A part of the pool. Any thread may use it."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._lock = threading.Lock()

    def try_take(self, nbytes: int, may_fill: float = 1.0) -> bool:
        with self._lock:
            if has_room := self.used_bytes + nbytes <= may_fill * self.limit_bytes:
                self.used_bytes += nbytes
            return has_room

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self.used_bytes -= nbytes


class MemoryPool:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.stored = Share(int(_STORED_SHARE * nbytes))
        """For what outlives its request. No load takes from it, so its holder alone decides what to drop."""
        self.refused_bytes = int(_REFUSED_SHARE * nbytes)
        """For connections that have been turned away and are not yet closed."""
        self.requests = Share(nbytes - self.stored.limit_bytes - self.refused_bytes)
        self.refusals = 0
        self._process = psutil.Process()
        self._other_bytes = self._unheld_bytes()

    @property
    def largest_hold_bytes(self) -> int:
        """It leaves room for the request's own connection and some idle ones, or it would be told to wait for ever."""
        return int(_LARGE_MAY_FILL * self.requests.limit_bytes) - _CONNECTIONS_BYTES

    def refusal(self, status: int = 429) -> HttpError:
        self.refusals += 1
        message = f"The server is busy: open requests fill its {format_bytes(self.nbytes)} for them. Try again shortly."
        return HttpError(status, message, code="rate_limit_exceeded")

    def reclaim(self) -> None:
        """What requests gave back stays resident while a cycle refers to it, or malloc keeps it for one thread."""
        if self._unheld_bytes() > self._other_bytes + _GARBAGE_SHARE * self.nbytes:
            gc.collect()
            return_freed_memory()
            self._other_bytes = max(self._other_bytes, self._unheld_bytes())

    def _unheld_bytes(self) -> int:
        return self._process.memory_info().rss - self.requests.used_bytes - self.stored.used_bytes


class TooLargeError(HttpError):
    """The request would not fit even if it were the only one."""

    def __init__(self, pool: MemoryPool, needed_bytes: int, purpose: str) -> None:
        wanted_mib = needed_bytes * pool.nbytes // pool.largest_hold_bytes // MIB + 2
        super().__init__(
            400,
            f"With {purpose}, the request needs {format_bytes(needed_bytes)} of the server's memory, and one request "
            f"may have {format_bytes(pool.largest_hold_bytes)}. Ask for less at a time, or restart the server with "
            f"--request-memory {wanted_mib}MiB or more.",
        )


class Hold:
    """What one request has taken. Any thread may use it."""

    def __init__(self, pool: MemoryPool) -> None:
        self.nbytes = 0
        self._pool = pool
        self._lock = threading.Lock()
        self._users = 1

    def take(self, nbytes: int, purpose: str, *, is_running: bool = False) -> None:
        """A modest request that `is_running` may have the last of the pool, so that newcomers never end it."""
        pool = self._pool
        if not nbytes:
            return
        with self._lock:
            total_bytes = self.nbytes + nbytes
            if total_bytes > pool.largest_hold_bytes:
                raise TooLargeError(pool, total_bytes, purpose)
            may_fill = _SMALL_MAY_FILL if total_bytes <= _SMALL_HOLD_BYTES else _LARGE_MAY_FILL
            if is_running:
                may_fill = 1.0 if total_bytes <= _MODEST_SHARE * pool.nbytes else _SMALL_MAY_FILL
            if not pool.requests.try_take(nbytes, may_fill):
                raise pool.refusal()
            self.nbytes = total_bytes

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self.nbytes -= nbytes
            self._pool.requests.give_back(nbytes)

    @contextlib.contextmanager
    def briefly(self, nbytes: int, purpose: str) -> Iterator[None]:
        self.take(nbytes, purpose)
        try:
            yield
        finally:
            self.give_back(nbytes)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Work in a thread cannot be stopped, so it keeps the hold even if the request ends meanwhile."""
        with self._lock:
            if not self._users:
                raise HttpError(503, "The request has ended.")
            self._users += 1
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._pool.requests.give_back(self.nbytes)
                self.nbytes = 0
