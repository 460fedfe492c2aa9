"""The pool of host memory that the plan gives to requests, and who holds how much of it."""

from jaxinfer.serve.errors import HttpError
from jaxinfer.units import format_bytes


class Share:
    """A part of the pool. It is used from the event loop alone."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0

    def try_take(self, nbytes: int) -> bool:
        if has_room := self.used_bytes + nbytes <= self.limit_bytes:
            self.used_bytes += nbytes
        return has_room

    def give_back(self, nbytes: int) -> None:
        self.used_bytes -= nbytes


class MemoryPool:
    def __init__(self, nbytes: int) -> None:
        self.stored = Share(nbytes // 4)
        """For what outlives its request. No load takes from it, so its holder alone decides what to drop."""
        self.requests = Share(nbytes - self.stored.limit_bytes)

    def take(self, nbytes: int) -> None:
        if not self.requests.try_take(nbytes):
            message = f"Open requests hold all {format_bytes(self.requests.limit_bytes)}. Try again shortly."
            raise HttpError(429, message, code="rate_limit_exceeded")
