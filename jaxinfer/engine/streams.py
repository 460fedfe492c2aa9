"""A running request as its caller holds it, in a thread or in asyncio. Dropping it aborts the request."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Self

from jaxinfer.engine.outputs import RequestOutput
from jaxinfer.engine.request import Request
from jaxinfer.errors import RequestError


class _Handle:
    def __init__(self, request: Request, abort: Callable[[str], None]) -> None:
        self.request_id = request.request_id
        self._mailbox = request.mailbox
        self._abort = abort
        self._is_over = False

    def abort(self) -> None:
        """Ends the request after the step that is running. Its unfinished choices get the finish reason `abort`."""
        if not self._is_over:
            self._abort(self.request_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def __del__(self) -> None:
        self.abort()

    def _take(self, wake: Callable[[], None]) -> RequestOutput | None:
        output = self._mailbox.take(wake)
        self._is_over = output is not None and output.finished
        return output

    def _ask_for_whole(self) -> None:
        if self._is_over:
            raise RequestError("This stream has been read to its end.")
        self._mailbox.holds_until_finished = True


class Stream(_Handle):
    """Yields what is new each time. A slow reader gets fewer, larger outputs."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> RequestOutput:
        while not self._is_over:
            news = threading.Event()
            if output := self._take(news.set):
                return output
            news.wait()
        raise StopIteration

    def result(self) -> RequestOutput:
        """Waits for the end, and gives all that has not been read."""
        self._ask_for_whole()
        with self:
            return next(self)


class AsyncStream(_Handle):
    """As `Stream`. Cancelling a wait for the next output loses nothing."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        while not self._is_over:
            news = asyncio.Event()
            if output := self._take(partial(_set_from_any_thread, asyncio.get_running_loop(), news)):
                return output
            await news.wait()
        raise StopAsyncIteration

    async def result(self) -> RequestOutput:
        """Waits for the end, and gives all that has not been read. Cancelling this aborts the request."""
        self._ask_for_whole()
        with self:
            return await anext(self)


def _set_from_any_thread(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, and the reader with it.
        loop.call_soon_threadsafe(event.set)
