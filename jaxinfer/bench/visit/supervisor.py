"""Runs each part in a child process, within its time, and starts another after a step that crashes or hangs."""

import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any

from jaxinfer.bench.visit.parts import Part, Setting, Status

START = "start"
"""The step that is blamed for what goes wrong outside any other."""
_LEAST_SECONDS_TO_START = 60
_SECONDS_TO_DIE = 5
_LOG_BYTES = 16_000

Message = dict[str, Any]


@dataclass
class PartRecord:
    name: str
    allowed_seconds: float
    seconds: float = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    logs: list[str] = field(default_factory=list)
    """The end of what each of its processes wrote to standard error."""


def allowances(parts: Sequence[Part], seconds: float) -> Iterator[tuple[Part, float]]:
    """Each part's share of the time that is left when it is asked for."""
    deadline = time.monotonic() + seconds
    for index, part in enumerate(parts):
        yield part, max(0, deadline - time.monotonic()) * part.share / sum(each.share for each in parts[index:])


class PartRun:
    def __init__(self, part: Part, setting: Setting, record: PartRecord, show: Callable[[Message], None]) -> None:
        self._part, self._setting, self._record, self._show = part, setting, record, show
        self._began = time.monotonic()
        self._deadline = self._began + record.allowed_seconds
        self._names = [START]

    def run(self) -> None:
        part, reason = self._part, "There was no time left."
        while self._waiting() and time.monotonic() < self._deadline:
            running, status, cause = self._attempt(part)
            if status == "failed" and len(running) > 1:
                part = replace(part, threads=1)  # One at a time, they show which of them is at fault.
                continue
            for name, since in running.items():
                self._note(name, status, cause, time.monotonic() - since)
            if status == "unfinished":
                break
            if part.is_chain or START in running:
                reason = "An earlier step could not run."
                break
            part = self._part
        for name in self._waiting():
            self._note(name, "skipped", reason, 0, is_shown=False)
        self._record.seconds = time.monotonic() - self._began

    def _attempt(self, part: Part) -> tuple[dict[str, float], Status, str]:
        """Runs one process. Gives the steps that its end cut short, each with its start, and why it ended."""
        task = {"part": asdict(part), "rehearse": self._setting.rehearse, "folder": str(self._setting.folder)}
        running, heard_at = dict[str, float](), time.monotonic()
        with self._worker(task | {"done": [step["name"] for step in self._record.steps]}) as messages:
            while True:
                suspects = running or {START: heard_at}
                patience = part.hang_seconds if running else max(part.hang_seconds, _LEAST_SECONDS_TO_START)
                hang_at = min(suspects.values()) + patience
                try:
                    message = messages.get(timeout=max(0, min(hang_at, self._deadline) - time.monotonic()))
                except Empty:
                    if hang_at <= self._deadline:
                        return suspects, "failed", f"It hung for {patience:g} s."
                    return suspects, "unfinished", "The part's time ran out."
                heard_at = time.monotonic()
                match message:
                    case {"steps": names}:
                        self._names = names
                    case {"started": name}:
                        running[name] = heard_at
                    case {"finished": name}:
                        del running[name]
                        self._note(name, *(message[key] for key in ("status", "text", "seconds", "figures")))
                    case {"warning": warning}:
                        self._record.warnings.append(warning)
                        self._show(message)
                    case {"error": error}:
                        return suspects, "skipped" if message.get("does_not_fit") else "failed", error
                    case {"exit": status} if status or self._waiting():
                        return suspects, "failed", _describe_exit(status)
                    case {"exit": _}:
                        return {}, "passed", ""

    @contextmanager
    def _worker(self, task: Message) -> Iterator[SimpleQueue[Message]]:
        messages: SimpleQueue[Message] = SimpleQueue()
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as log:
            given.write(json.dumps(task).encode())
            given.seek(0)
            command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
            process = subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=log)
            threading.Thread(target=_listen, args=(process, messages), name="jaxinfer-visit", daemon=True).start()
            try:
                yield messages
            finally:
                process.kill()
                with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver cannot be killed.
                    process.wait(_SECONDS_TO_DIE)
                log.seek(max(0, log.seek(0, 2) - _LOG_BYTES))
                self._record.logs.append(log.read().decode(errors="replace"))

    def _waiting(self) -> list[str]:
        done = {step["name"] for step in self._record.steps}
        return [name for name in self._names if name not in done]

    def _note(
        self, name: str, status: Status, text: str, seconds: float, figures: Any = None, *, is_shown: bool = True
    ) -> None:
        step = {"name": name, "status": status, "text": text, "seconds": seconds, "figures": figures or {}}
        self._record.steps.append(step)
        if is_shown:
            self._show(step)


def _listen(process: "subprocess.Popen[bytes]", messages: SimpleQueue[Message]) -> None:
    assert process.stdout is not None
    with process.stdout:
        for line in process.stdout:
            with suppress(ValueError):  # A process that dies may leave half a line.
                messages.put(json.loads(line, parse_constant=lambda _: None))  # NaN is not JSON.
    messages.put({"exit": process.wait()})


def _describe_exit(status: int) -> str:
    how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    return f"Its process {how}. --json saves what it last wrote."
