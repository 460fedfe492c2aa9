"""The engine's own thread, the few calls that any other thread may make, and the watch for a stuck step."""

import atexit
import logging
import os
import queue
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from jaxinfer.engine.outputs import EngineStats
from jaxinfer.engine.request import Request
from jaxinfer.engine.step_loop import StepLoop
from jaxinfer.engine.streams import Mailbox
from jaxinfer.errors import EngineError, UsageError
from jaxinfer.hardware.detection import jax_is_running
from jaxinfer.planner.layout import Layout
from jaxinfer.runtime.jax_setup import compilation_count

GRACE_SECONDS = 1.0
"""How long a step is waited for by a caller who is in a hurry."""
TIMEOUT_VARIABLE = "JAXINFER_STEP_TIMEOUT"

_RESIDENT_GPU_SECONDS = 300
_OTHER_SECONDS = 1800
_WATCHDOG_CHECKS = 10
_FORKED = (
    "This process was made by fork after JAX had started, and a model cannot run in it. Use threads, which share "
    "one model, or start processes with multiprocessing's 'spawn' and load a model in each."
)

logger = logging.getLogger(__name__)
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
_had_jax_at_fork = _is_forked = False


class Engine:
    def __init__(self, step_loop: StepLoop, step_timeout_seconds: float, lost: Future[EngineError]) -> None:
        """`lost` is set if no step can ever run again."""
        self.failure: EngineError | None = None
        self.stopped: Future[EngineError] = Future()
        self.stopped.set_running_or_notify_cancel()  # No waiter can cancel it for the others.
        # New requests, the id of one to abort, or None to stop. A SimpleQueue may be used even from a finalizer.
        self._inbox: queue.SimpleQueue[Sequence[Request] | str | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._unfinished: dict[str, Mailbox] = {}
        self._stats = EngineStats()
        self._is_stuck = False
        self._watchdog = Watchdog(step_timeout_seconds, self._give_up)
        self._thread = threading.Thread(target=self._run, args=(step_loop,), name="jaxinfer-engine", daemon=True)
        self._thread.start()
        _engines.add(self)
        lost.add_done_callback(lambda done: self._give_up(done.result()))

    @property
    def is_working(self) -> bool:
        return self._thread.is_alive() and not self._is_stuck

    def submit(self, requests: Sequence[Request]) -> None:
        with self._lock:
            if self.failure:
                raise EngineError(*self.failure.args)
            self._unfinished |= {request.request_id: request.mailbox for request in requests}
            self._inbox.put(requests)

    def abort(self, request_id: str) -> None:
        if not self.failure:
            self._inbox.put(request_id)

    def stats(self) -> EngineStats:
        with self._lock:
            running = 0 if self.failure else self._stats.requests_running
            waiting = len(self._unfinished) - running
        return replace(
            self._stats, requests_running=running, requests_waiting=waiting, compilations_total=compilation_count()
        )

    def close(self, wait_seconds: float | None = None) -> None:
        """Fails what is unfinished at once. The memory is freed when the step that is running ends."""
        self._stop(EngineError("The engine has been closed."))
        self._wait_for_thread(wait_seconds)

    def abandon(self) -> None:
        """As `close`, but takes no lock, since a finalizer may run while its thread holds one."""
        self._inbox.put(None)
        self._wait_for_thread(GRACE_SECONDS)

    def disown(self) -> None:
        """For a forked child, in which the holder of a lock may be gone."""
        self._lock, self.failure = threading.RLock(), self.failure or EngineError(_FORKED)
        for mailbox in self._unfinished.values():
            mailbox.disown(self.failure)
        self._unfinished = {}

    def _wait_for_thread(self, seconds: float | None) -> None:
        if threading.current_thread() is self._thread:
            return
        # In short waits, since the step may be found stuck meanwhile.
        waited = 0.0
        while self.is_working and (seconds is None or waited < seconds):
            self._thread.join(0.1)
            waited += 0.1

    def _run(self, step_loop: StepLoop) -> None:
        try:
            while self._read_inbox(step_loop) and not self.failure:
                with self._watchdog:
                    step_loop.turn(self._report)
        except Exception as error:
            failure = error if isinstance(error, EngineError) else EngineError(f"The engine failed: {error!r}")
            logger.error("%s", failure, exc_info=failure is not error)
            self._stop(EngineError(*failure.args))
        finally:
            self._stop(EngineError("The engine has been closed."))
            with self._watchdog:
                step_loop.close()
            self._watchdog.stop()

    def _read_inbox(self, step_loop: StepLoop) -> bool:
        """Waits only if there is nothing else to do. False means stop."""
        while step_loop.is_idle or not self._inbox.empty():
            message = self._inbox.get()
            if message is None:
                return False
            if isinstance(message, str):
                step_loop.abort(message)
            else:
                for request in message:
                    step_loop.add(request)
        return True

    def _report(self, stats: EngineStats, finished_ids: list[str]) -> None:
        with self._lock:
            if not self.failure:
                self._stats = stats
                for request_id in finished_ids:
                    del self._unfinished[request_id]

    def _give_up(self, failure: EngineError) -> None:
        logger.error("%s", failure)
        self._is_stuck = True
        self._stop(failure)

    def _stop(self, failure: EngineError) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            unfinished, self._unfinished = self._unfinished, {}
        for mailbox in unfinished.values():
            mailbox.fail(failure)
        self._inbox.put(None)
        self.stopped.set_result(failure)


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
    """Notices when whatever runs inside `with` has run for too long."""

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
        while checks < _WATCHDOG_CHECKS:
            if self._stopped.wait(self._limit_seconds / _WATCHDOG_CHECKS):
                return
            work = self._work
            seen, checks = work, checks + 1 if work is not None and work is seen else 0
        self._on_stuck(
            EngineError(
                f"A step has not finished in {self._limit_seconds:g} seconds, so the engine has stopped. A device or "
                f"another host may be lost. If steps are only slow, raise {TIMEOUT_VARIABLE}."
            )
        )


def refuse_if_forked() -> None:
    if _is_forked:
        raise EngineError(_FORKED)


def _before_fork() -> None:
    """The question takes a lock, which the child could not."""
    global _had_jax_at_fork
    _had_jax_at_fork = jax_is_running()


def _after_fork() -> None:
    """A child has none of its parent's threads, JAX's among them, so it would wait for them for ever."""
    global _is_forked
    _is_forked = _had_jax_at_fork
    for engine in list(_engines):
        engine.disown()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


@atexit.register  # After JAX's own handlers, and so it runs before they take the devices away.
def _close_all() -> None:
    """Steps must end first: a thread that comes back from one while Python shuts down aborts the process."""
    for engine in list(_engines):
        engine.close(GRACE_SECONDS)
        if engine.is_working:
            logger.warning("Waiting for the model's current step to end. Ctrl-C leaves at once.")
            sys.stdout.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            engine.close()
