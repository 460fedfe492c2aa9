"""Checks that the plan is the peak: serves each combination under the worst load, and compares its peak to its plan.

    python benchmarks/memory.py [--only NAME ...] [--plot docs/memory.svg]

The server starts with an empty compilation cache, since compiling takes memory too. Linux only.
"""

import argparse
import json
import os
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import psutil

from jaxinfer.bench.peak_memory import peak_resident_bytes
from jaxinfer.units import MIB

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct -q int8 --max-model-len 512 --max-num-seqs 2"
COMBINATIONS = {
    "135M": f"{SMALL} --max-model-len 1024 --max-num-seqs 2",
    "135M, 4k context": f"{SMALL} -q int8 --max-model-len 4096 --max-num-seqs 1",
    "135M int4, eager": f"{SMALL} -q int4 --max-model-len 512 --max-num-seqs 4 --enforce-eager",
    "135M float32": f"{SMALL} --dtype float32 --max-model-len 512 --max-num-seqs 4",
    "135M int4, -tp 2": f"{SMALL} -q int4 -tp 2 --max-model-len 512 --max-num-seqs 4",
    "135M int8, -pp 3": f"{SMALL} -q int8 -pp 3 --max-model-len 512 --max-num-seqs 4",
    "135M, 150 MiB device": f"{SMALL} --device-memory 150MiB --max-model-len 512",
    "135M int4, swap": f"{SMALL} -q int4 --device-memory 150MiB --swap-space 0.05 --max-model-len 512",
    "360M int8, int8 cache": f"{MEDIUM} -q int8 --kv-cache-dtype int8 --max-model-len 1024 --max-num-seqs 2",
    "360M nf4, all on host": f"{MEDIUM} -q nf4 --cpu-offload-gb 10 --max-model-len 512 --max-num-seqs 2",
    "1.7B int4, -tp 2": f"{LARGE} -q int4 -tp 2 --max-model-len 512 --max-num-seqs 2",
    "1.7B, from disk": f"{LARGE} --host-memory 1500MiB --max-model-len 256 --max-num-seqs 2",
    "Experts, cached on device": f"{MIXTURE} --device-memory 800MiB",
    "Experts, cached in RAM": f"{MIXTURE} --expert-cache 500MiB",
}


@dataclass(frozen=True)
class Result:
    name: str
    planned_bytes: int
    ready_bytes: int
    """The peak when the server first answers."""
    peak_bytes: int

    @property
    def ratio(self) -> float:
        return self.peak_bytes / self.planned_bytes


def measure(name: str, arguments: list[str]) -> Result:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "jaxinfer", "serve", *arguments, "--port", str(port)]
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, stderr=log, env=os.environ | {"JAXINFER_CACHE_DIR": cache})
        try:
            while (plan := _get(f"http://127.0.0.1:{port}/plan")) is None:
                if server.poll() is not None:
                    raise ChildProcessError(f"The server ended with status {server.returncode}.")
                time.sleep(1)
            ready_bytes = _peak_with_workers(server.pid)
            _worst_load(f"http://127.0.0.1:{port}/v1/completions", plan)
            return Result(name, plan["host"]["total_bytes"], ready_bytes, _peak_with_workers(server.pid))
        except OSError as error:
            log.seek(0)
            raise RuntimeError(f"{shlex.join(command)} failed:\n{log.read()}") from error
        finally:
            server.kill()
            server.wait()


def _peak_with_workers(pid: int) -> int:
    """The sum of each process's own peak, which is no less than the peak of their sum."""
    return sum(map(peak_resident_bytes, [pid, *(child.pid for child in psutil.Process(pid).children())]))


def _worst_load(url: str, plan: dict) -> None:
    """More full-context prompts at once than the cache and the swap space hold, each echoed with log-probabilities."""
    context = plan["max_model_len"]
    cache_bytes = sum(device["kv_cache_bytes"] for device in plan["devices"])
    held_tokens = plan["kv_cache_tokens"] * (1 + plan["host"]["swap_bytes"] / cache_bytes)

    def complete(seed: int) -> None:
        prompt = random.Random(seed).choices(range(20, 200), k=context - 8)
        body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "echo": True, "logprobs": 5, "top_p": 0.9}
        request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        while True:
            try:
                with urlopen(request) as response:
                    assert json.load(response)["usage"]["total_tokens"] == context
                    return
            except HTTPError as error:
                if error.code != 429:
                    raise
                time.sleep(int(error.headers["Retry-After"]))

    prompts = int(held_tokens / context) + 2
    with ThreadPoolExecutor(prompts) as pool:
        list(pool.map(complete, range(prompts)))


def _get(url: str) -> dict | None:
    try:
        with urlopen(url, timeout=5) as response:
            return json.load(response)
    except (URLError, OSError):
        return None


def plot(results: list[Result]) -> str:
    """A bar per combination: its peak as a share of its plan, over the band from 0.8 to 1."""
    left, scale, top, pitch = 170, 400, 44, 24
    band = pitch * len(results) + 8
    height = top + band + 18
    shapes = [
        f'<rect width="100%" height="100%" fill="white"/><text x="{left}" y="20" font-weight="bold">'
        "Measured peak resident memory, as a share of the plan</text>",
        f'<rect x="{left + 0.8 * scale}" y="{top - 8}" width="{0.2 * scale}" height="{band}" fill="#dff0df"/>',
    ]
    for row, result in enumerate(results):
        y = top + pitch * row
        figures = f"{result.peak_bytes / MIB:.0f} of {result.planned_bytes / MIB:.0f} MiB"
        shapes += [
            f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{escape(result.name)}</text>',
            f'<rect x="{left}" y="{y}" width="{result.ratio * scale:.1f}" height="16" fill="#3b6ea5"/>',
            f'<text x="{left + 6}" y="{y + 12}" fill="white">{figures}</text>',
            f'<text x="{left + scale + 12}" y="{y + 12}">{result.ratio:.2f}</text>',
        ]
    shapes += [
        f'<text x="{left + tick * scale}" y="{height - 8}" text-anchor="middle">{tick:g}</text>' for tick in (0, 0.8, 1)
    ]
    size = f'width="{left + scale + 60}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *shapes, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="*", choices=COMBINATIONS, default=list(COMBINATIONS), metavar="NAME")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps results from one run to the next")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    kept = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name in options.only:
        result = measure(name, shlex.split(COMBINATIONS[name]))
        kept[name] = asdict(result)
        sizes = (f"{size / MIB:6.0f}" for size in (result.planned_bytes, result.ready_bytes, result.peak_bytes))
        print("{:<24} plan {}  ready {}  peak {} MiB  {:.2f}".format(name, *sizes, result.ratio), flush=True)
        if options.results:
            options.results.write_text(json.dumps(kept))
    results = [Result(**kept[name]) for name in COMBINATIONS if name in kept]
    if options.plot:
        options.plot.write_text(plot(results))
    return 0 if all(0.8 <= result.ratio <= 1 for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
