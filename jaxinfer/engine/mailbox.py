"""Carries one request's outputs from the engine's thread to its reader, without the engine ever waiting."""

import threading
from collections.abc import Callable

from jaxinfer.engine.outputs import RequestOutput, merged
from jaxinfer.errors import JaxinferError, RequestError

MAX_UNREAD_ENTRIES = 500_000


class Mailbox:
    """Holds at most one output: later ones are merged into it until it is read."""

    def __init__(self) -> None:
        self.holds_until_finished = False
        """The reader wants the whole result, and is not woken for pieces of it."""
        self._lock = threading.Lock()
        self._unread: RequestOutput | None = None
        self._unread_entries = 0
        self._error: JaxinferError | None = None
        self._is_finished = False
        self._wake: Callable[[], None] | None = None

    def put(self, output: RequestOutput) -> None:
        with self._lock:
            if self._error:
                return
            if self._unread_entries > MAX_UNREAD_ENTRIES and not self.holds_until_finished:
                raise RequestError(
                    f"The stream was stopped, since over {MAX_UNREAD_ENTRIES} tokens and log-probabilities lay unread. "
                    "Read it as it runs, or use generate."
                )
            for choice in output.outputs:
                self._unread_entries += len(choice.token_ids) + sum(map(len, choice.logprobs or ()))
            self._unread = merged(self._unread, output) if self._unread else output
            self._is_finished = output.finished
        if output.finished or not self.holds_until_finished:
            self._wake_reader()

    def fail(self, error: JaxinferError) -> None:
        with self._lock:
            if not self._is_finished and not self._error:
                self._error = error
        self._wake_reader()

    def take(self, wake: Callable[[], None]) -> RequestOutput | None:
        """What is unread. If that is nothing yet, `wake` is called, from any thread, when it is time to ask again."""
        with self._lock:
            if self._unread and (self._is_finished or not self.holds_until_finished):
                output, self._unread, self._unread_entries = self._unread, None, 0
                return output
            if self._error:
                # Many readers may be given one error, and each needs a traceback of its own.
                raise type(self._error)(*self._error.args)
            self._wake = wake
            return None

    def _wake_reader(self) -> None:
        with self._lock:
            wake, self._wake = self._wake, None
        if wake:
            wake()
