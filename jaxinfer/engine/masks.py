"""Follows grammars on threads of their own. A choice whose mask is not ready sits out a step, and holds up no other."""

import os
import queue
import sys
import threading
import time
from collections.abc import Iterator

from jaxinfer.engine.request import Choice

_SLOW_LANE_NICENESS = 10


class MaskMaker:
    """Slow grammars have a lane to themselves, which gives way to the model's own threads."""

    def __init__(self) -> None:
        self._lanes: dict[bool, tuple[queue.SimpleQueue[Choice | None], threading.Thread]] = {}
        self._done: queue.SimpleQueue[tuple[Choice, Exception | None]] = queue.SimpleQueue()
        self._quick: set[Choice] = set()
        self._slow: set[Choice] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._quick or self._slow)

    def start(self, choice: Choice) -> None:
        is_slow = choice.has_slow_grammar
        if is_slow not in self._lanes:
            lane: queue.SimpleQueue[Choice | None] = queue.SimpleQueue()
            thread = threading.Thread(target=self._work, args=(lane, is_slow), name="jaxinfer-masks", daemon=True)
            self._lanes[is_slow] = lane, thread
            thread.start()
        (self._slow if is_slow else self._quick).add(choice)
        self._lanes[is_slow][0].put(choice)

    def take(self, seconds: float, *, needs_one: bool) -> Iterator[tuple[Choice, Exception | None]]:
        """Those that are done. It waits up to `seconds` for the quick ones, or if it needs one, for any."""
        deadline = time.monotonic() + seconds
        while self.is_busy:
            waits = bool(self._quick) or needs_one
            try:
                choice, error = self._done.get(timeout=max(0.0, deadline - time.monotonic()) if waits else 0)
            except queue.Empty:
                return
            self._quick.discard(choice)
            self._slow.discard(choice)
            needs_one = False
            yield choice, error

    def close(self) -> None:
        lanes, self._lanes = self._lanes, {}
        for lane, thread in lanes.values():
            lane.put(None)
            thread.join()

    def _work(self, lane: "queue.SimpleQueue[Choice | None]", is_slow: bool) -> None:
        if is_slow and sys.platform == "linux":  # Elsewhere, niceness is the whole process's.
            os.nice(_SLOW_LANE_NICENESS)
        while choice := lane.get():
            try:
                if self._lanes and not choice.finish_reason:
                    choice.follow_grammar()
                self._done.put((choice, None))
            except Exception as error:
                self._done.put((choice, error.with_traceback(None)))
            del choice  # An idle lane must not keep a request's memory.
