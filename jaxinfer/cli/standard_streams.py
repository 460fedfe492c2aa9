"""Makes the standard streams safe to use, however the program was started."""

import os
import sys
from typing import IO, TextIO

from jaxinfer.errors import UsageError

_closed: list[IO[str]] = []


def prepare_streams() -> None:
    """A closed stream gets the null device, or the next file that is opened would take its number and its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            # The lowest free number is the stream's own, and child processes need it too.
            os.set_inheritable(descriptor := os.open(os.devnull, os.O_RDWR), True)
            _closed.append(open(descriptor, mode, errors="replace", closefd=False))  # noqa: SIM115
            setattr(sys, name, _closed[-1])
    if hasattr(sys.stdout, "reconfigure"):  # A model may write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")


def require_stdout() -> None:
    if sys.stdout in _closed:
        raise UsageError("Standard output is closed, so the results would be lost. Send it to a file or to /dev/null.")


def require_stdin() -> None:
    if sys.stdin in _closed:
        raise UsageError("Standard input is closed, so there is nothing to read. Pipe some text in.")


def tell(text: str) -> None:
    """For standard error. A full disk there, or a reader that has left, must not cost the results."""
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def flush(stream: TextIO) -> None:
    """What cannot be written is dropped. Python would complain of it on its way out, and change the exit status."""
    try:
        stream.flush()
    except OSError:
        _discard(stream)


def _discard(stream: TextIO) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, stream.fileno())
    os.close(null)
