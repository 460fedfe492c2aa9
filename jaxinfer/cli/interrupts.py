"""Makes Ctrl-C end the process at once, even while the main thread is compiling or computing in C++."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

INTERRUPTED_STATUS = 130
_SECONDS_TO_CLEAN_UP = 1.0


@contextmanager
def prompt_interrupts() -> Iterator[None]:
    """The main thread gets a moment to unwind and remove what it half wrote. Nothing waits for other threads."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    interrupted = threading.Event()
    threading.Thread(target=_watch, args=(receiver, interrupted), name="jaxinfer-interrupts", daemon=True).start()
    previous = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    try:
        yield
    except BaseException as error:
        # An import or a library that is interrupted may raise something else.
        if isinstance(error, KeyboardInterrupt) or interrupted.is_set():
            _exit()
        raise
    finally:
        signal.set_wakeup_fd(previous)
        sender.close()


def _watch(receiver: socket.socket, interrupted: threading.Event) -> None:
    with receiver:
        while numbers := receiver.recv(64):
            if signal.SIGINT in numbers:
                interrupted.set()
                time.sleep(_SECONDS_TO_CLEAN_UP)
                _exit()


def _exit() -> NoReturn:
    with suppress(OSError):
        if sys.stderr.isatty():
            os.write(sys.stderr.fileno(), b"\n")
    os._exit(INTERRUPTED_STATUS)
