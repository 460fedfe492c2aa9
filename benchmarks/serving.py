"""Starts `jaxinfer serve` on a free loopback port, for the benchmarks that go through HTTP."""

import contextlib
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RunningServer:
    port: int
    pid: int
    log: list[str]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextlib.contextmanager
def serving(model: str, flags: Sequence[str]) -> Iterator[RunningServer]:
    command = [sys.executable, "-m", "jaxinfer", "serve", model, *flags, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log: list[str] = []
        try:
            for line in process.stderr:
                log.append(line)
                if address := re.search(r"^Serving .* at http://127\.0\.0\.1:(\d+)", line):
                    break
            else:
                sys.exit("".join(log))
            reader = threading.Thread(target=log.extend, args=[process.stderr])
            reader.start()
            yield RunningServer(int(address[1]), process.pid, log)
            process.terminate()
            reader.join()
        finally:
            process.kill()
