"""Keeps the server going when nobody reads its stderr: lines wait in a bounded queue, and the rest are counted."""

import contextlib
import io
import logging
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import TextIO

_MOST_QUEUED_CHARS = 256 << 10
_FLUSH_SECONDS = 1.0


class LossyStream(io.TextIOBase):
    """A write never waits. One thread passes whole lines on to the descriptor, and only that thread can block."""

    def __init__(self, descriptor: int) -> None:
        self.dropped_lines = 0
        self._descriptor, self._reader = descriptor, os.dup(descriptor)
        self._lines: deque[str] = deque()
        self._unfinished = ""
        self._queued_chars = 0
        self._unreported_lines = 0
        self._is_stopping = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._forward, name="jaxinfer-log", daemon=True)
        self._thread.start()

    def fileno(self) -> int:
        return self._descriptor

    def write(self, text: str) -> int:
        with self._changed:
            lines, newline, rest = (self._unfinished + text).rpartition("\n")
            self._unfinished = rest[:_MOST_QUEUED_CHARS]
            if newline and self._queued_chars + len(lines) > _MOST_QUEUED_CHARS:
                self._count_dropped(lines + newline)
            elif newline:
                self._enqueue(lines + newline)
        return len(text)

    def stop(self) -> None:
        """Waits a moment for what is queued. A reader that is still stalled gets nothing more from this process."""
        with self._changed:
            self._enqueue(self._unfinished)
            self._is_stopping = True
        self._thread.join(_FLUSH_SECONDS)
        if self._thread.is_alive() or not self._is_writable():
            self._mute()
        else:
            os.close(self._reader)

    def _enqueue(self, lines: str) -> None:
        if self._unreported_lines:
            lines = f"warning: {self._unreported_lines} lines of this log were dropped, since it was not read.\n{lines}"
            self._unreported_lines = 0
        self._lines.append(lines)
        self._queued_chars += len(lines)
        self._changed.notify()

    def _count_dropped(self, lines: str) -> None:
        self.dropped_lines += lines.count("\n")
        self._unreported_lines += lines.count("\n")

    def _forward(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines or self._is_stopping)
                if not self._lines:
                    return
                lines = self._lines.popleft()
                self._queued_chars -= len(lines)
            try:
                self._write_through(lines.encode(errors="backslashreplace"))
            except OSError:  # The reader is gone, or the disk is full.
                with self._changed:
                    self._count_dropped(lines)

    def _write_through(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._reader, data[: select.PIPE_BUF]) :]
            if not self._is_writable():
                # Native code, such as XLA's, writes to the descriptor itself and would block on the engine's thread.
                self._mute()
                select.select([], [self._reader], [])
                os.dup2(self._reader, self._descriptor)

    def _is_writable(self) -> bool:
        return bool(select.select([], [self._reader], [], 0)[1])

    def _mute(self) -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._descriptor)


@contextlib.contextmanager
def lossy_stderr() -> Iterator[LossyStream]:
    """Takes the place of stderr for `print`, for warnings, and for the handlers of every logger."""
    stderr = sys.stderr
    stderr.flush()
    lossy = LossyStream(stderr.fileno())
    _redirect_handlers(stderr, lossy)
    sys.stderr = lossy
    try:
        yield lossy
    finally:
        sys.stderr = stderr
        lossy.stop()
        _redirect_handlers(lossy, stderr)


def _redirect_handlers(old: TextIO | LossyStream, new: TextIO | LossyStream) -> None:
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)
