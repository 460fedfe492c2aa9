"""Carries a running request's outputs from the engine's thread to its caller, in a thread or in asyncio."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Self

from jaxinfer.engine.outputs import RequestOutput, merged
from jaxinfer.engine.replies import News, Reply
from jaxinfer.errors import JaxinferError, RequestError
from jaxinfer.text.grammar import Grammar

MAX_UNREAD_ENTRIES = 500_000
_QUICK_ENTRIES = 1000
"""An event loop makes an output of this many tokens and log-probabilities itself, in about a millisecond."""


class Mailbox:
    """Later news is merged into what is unread, so the engine never waits. The reader makes an output of it."""

    def __init__(self, reply: Reply, grammar: Grammar | None) -> None:
        self.grammar = grammar
        self.holds_until_finished = False
        """The reader wants the whole result, and is not woken for pieces of it."""
        self._reply = reply
        self._entries_per_token = 1 if reply.params.logprobs is None else 1 + max(1, reply.params.logprobs)
        self._lock = threading.Lock()
        self._unread: News | None = None
        self._unread_entries = 0
        self._error: JaxinferError | None = None
        self._is_finished = False
        self._wake: Callable[[], None] | None = None
        self._reading = threading.RLock()
        self._output: RequestOutput | None = None

    @property
    def unread_entries(self) -> int:
        return self._unread_entries

    @property
    def is_slow_to_take(self) -> bool:
        news = self._unread
        return self._unread_entries > _QUICK_ENTRIES or bool(news and news.prompt_scores)

    def put(self, news: News) -> None:
        with self._lock:
            if self._error:
                return
            if self._unread_entries > MAX_UNREAD_ENTRIES and not self.holds_until_finished:
                raise RequestError(
                    f"The stream was stopped, since over {MAX_UNREAD_ENTRIES} tokens and log-probabilities lay unread. "
                    "Read it as it runs, or use generate."
                )
            for choice in news.choices.values():
                self._unread_entries += len(choice.token_ids) * self._entries_per_token
            if self._unread:
                self._unread.extend(news)
            else:
                self._unread = news
            self._is_finished = news.finished
        if news.finished or not self.holds_until_finished:
            self._wake_reader()

    def fail(self, error: JaxinferError) -> None:
        with self._lock:
            if not self._is_finished and not self._error:
                self._error = error
        self._wake_reader()

    def disown(self, error: JaxinferError) -> None:
        """As `fail`, for a forked child. The reader that waits is its parent's."""
        self._lock, self._reading, self._wake = threading.Lock(), threading.RLock(), None
        self.fail(error)

    def prepare(self) -> None:
        """Does the work of the next `take`, and keeps its result."""
        with self._reading:
            with self._lock:
                news, self._unread = self._unread, None
            if news:
                output = self._reply.output_of(news)
                self._output = merged(self._output, output) if self._output else output

    def take(self, wake: Callable[[], None]) -> RequestOutput | None:
        """What is unread. If that is nothing yet, `wake` is called, from any thread, when it is time to ask again."""
        with self._reading:
            with self._lock:
                if not ((self._unread or self._output) and (self._is_finished or not self.holds_until_finished)):
                    if self._error:
                        # Many readers may be given one error, and each needs a traceback of its own.
                        raise type(self._error)(*self._error.args)
                    self._wake = wake
                    return None
                self._unread_entries = 0
            self.prepare()
            output, self._output = self._output, None
            return output

    def _wake_reader(self) -> None:
        with self._lock:
            wake, self._wake = self._wake, None
        if wake:
            wake()


class _Handle:
    """A request as its caller holds it. Dropping it aborts the request."""

    def __init__(self, request_id: str, mailbox: Mailbox, abort: Callable[[str], None]) -> None:
        self.request_id = request_id
        self._mailbox = mailbox
        self._abort = abort
        self._is_over = False

    @property
    def unread_entries(self) -> int:
        """Tokens and log-probabilities that have been made and not yet read."""
        return self._mailbox.unread_entries

    @property
    def grammar_bytes(self) -> int:
        """What its grammar has grown by."""
        return self._mailbox.grammar.grown_bytes if self._mailbox.grammar else 0

    def abort(self) -> None:
        """Ends the request after the step that is running. Its unfinished choices get the finish reason `abort`."""
        if not self._is_over:
            self._abort(self.request_id)

    def ask_for_whole(self) -> None:
        """Says that `result` will be called, so that no limit applies to what lies unread until then."""
        if self._is_over:
            raise RequestError("This stream has been read to its end.")
        self._mailbox.holds_until_finished = True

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
        self.ask_for_whole()
        with self:
            return next(self)


class AsyncStream(_Handle):
    """As `Stream`. Cancelling a wait for the next output loses nothing."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        while not self._is_over:
            if self._mailbox.is_slow_to_take:
                await asyncio.to_thread(self._mailbox.prepare)
            news = asyncio.Event()
            if output := self._take(partial(_set_from_any_thread, asyncio.get_running_loop(), news)):
                return output
            await news.wait()
        raise StopAsyncIteration

    async def result(self) -> RequestOutput:
        """Waits for the end, and gives all that has not been read. Cancelling this aborts the request."""
        self.ask_for_whole()
        with self:
            return await anext(self)


def _set_from_any_thread(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, and the reader with it.
        loop.call_soon_threadsafe(event.set)
