"""Under each kind of load, and all at once, a real server and its workers stay within the plan and keep answering."""

import asyncio
import contextlib
import json
import os
import re
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import psutil
import pytest

from jaxinfer.bench.peak_memory import peak_resident_bytes
from jaxinfer.units import KIB, MIB
from tests.tiny import write_tiny_model

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
CONTEXT, VOCABULARY = 2048, 8192
CONNECTIONS = 4000
PATIENCE_SECONDS = 3
# It tells a hang from an answer, and is no measure of speed.
HANG_SECONDS = 30


def post(path, **body):
    data = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    return f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: test\r\n\r\n".encode()


def said(text):
    return [{"role": "user", "content": text}]


def with_schema(number):
    properties = {f"property_{number}_{index}": {"type": "string", "maxLength": 20 + index} for index in range(210)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return post(CHAT, messages=said("Hi"), structured_outputs={"json": schema})


def scored(prompts):
    return post(COMPLETE, prompt=[[300 + token for token in range(2000)]] * prompts, prompt_logprobs=20, max_tokens=1)


def loads():
    """Each is a list of requests, sent at once on connections of their own by clients that read only the head."""
    bias = dict.fromkeys(range(VOCABULARY), 0.5)
    long_string = {"json": {"type": "string", "maxLength": 100_000}}
    endless = {"prompt": "Hi", "max_tokens": CONTEXT, "ignore_eos": True}
    return {
        "schemas": [with_schema(number) for number in range(236)],
        "growing grammars": [post(CHAT, messages=said("Hi"), min_tokens=1900, structured_outputs=long_string)] * 8,
        "stalled bodies": [post(COMPLETE, prompt="a" * (64 * KIB - 13))[:-1]] * CONNECTIONS,
        "prompt log-probabilities": [scored(12)] * 3 + [scored(1)] * 12,
        "logit_bias, then conversations": [
            post(COMPLETE, **endless, n=128, logit_bias=bias),
            *[post(COMPLETE, **endless, n=8, logit_bias=bias)] * 16,
            post(COMPLETE, **endless, logit_bias=dict.fromkeys(range(700_000), 1)),
            *[post(CHAT, messages=said("a b" * 2_700_000))] * 4,
            *[post(CHAT, messages=said("a b" * 500_000 + "😀"))] * 4,
        ],
        "tokenizing": [post("/tokenize", prompt="1 " * size, return_token_strs=True) for size in (250_000, 60_000)] * 4,
        "unread streams": [
            post(CHAT, messages=said("Hi"), ignore_eos=True, logprobs=True, top_logprobs=20, stream=True)
        ]
        * 200,
        "many choices": [post(COMPLETE, **endless, n=128, stop=[f"{index:1000}" for index in range(8)])] * 4
        + [post(COMPLETE, **endless | {"prompt": "a" * 2000}, n=128)] * 16,
        "many headers": [post(COMPLETE, **endless).replace(b"Host:", (b"a:%250d\r\n" % 0) * 120 + b"Host:")] * 1000,
    }


async def ask(port, request, connections):
    """The status. Every refusal for load must say when to come back."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=4 * KIB)
    connections.callback(lambda: writer.is_closing() or writer.transport.abort())
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    status = int(head.split()[1])
    assert status not in (429, 503) or b"retry-after" in head
    return status


async def ask_alone(port, request):
    with contextlib.ExitStack() as connections:
        return await asyncio.wait_for(ask(port, request, connections), HANG_SECONDS)


async def apply(port, requests):
    """The load's statuses, those of small requests beside it, and the longest wait for one of the latter."""
    loop = asyncio.get_running_loop()
    small = [get("/health"), get("/metrics"), post(CHAT, messages=said("Hi"), max_tokens=1, stream=True)]
    with contextlib.ExitStack() as connections:
        tasks = [asyncio.create_task(ask(port, request, connections)) for request in requests]
        answers, longest_seconds = Counter(), 0
        for _ in range(2 * PATIENCE_SECONDS):
            await asyncio.sleep(0.5)
            for request in small:
                started = loop.time()
                answers[await ask_alone(port, request)] += 1
                longest_seconds = max(longest_seconds, loop.time() - started)
        statuses = Counter("open" if task.cancel() else outcome(task) for task in tasks)
    return statuses, answers, longest_seconds


def outcome(task):
    return "reset" if isinstance(task.exception(), ConnectionError | asyncio.IncompleteReadError) else task.result()


async def until_served(port, request):
    async with asyncio.timeout(HANG_SECONDS):
        while (status := await ask_alone(port, request)) in (429, 503):
            await asyncio.sleep(0.2)
    return status


def peak_since_last_call(pid):
    """The sum of each process's own peak, which is no less than the peak of their sum."""
    pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    total = sum(map(peak_resident_bytes, pids))
    for each in pids:
        Path(f"/proc/{each}/clear_refs").write_text("5")
    return total


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2 * CONNECTIONS:
        pytest.skip("too few files may be open")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * CONNECTIONS), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells another process's peak")
@pytest.mark.usefixtures("many_files")
def test_the_peak_is_within_the_plan_under_every_load(tmp_path):
    """`pytest -s` shows the figures. Nobody reads the server's stderr once it is up."""

    model = write_tiny_model(tmp_path / "model", max_position_embeddings=CONTEXT, vocab_size=VOCABULARY)
    flags = ["--port=0", "--enforce-eager", "--max-num-seqs=4", "--max-num-batched-tokens=64"]
    environment = os.environ | {"JAXINFER_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "jaxinfer", "serve", model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"http://\S+:(\d+)", line)))
            host = httpx.get(f"http://127.0.0.1:{port}/plan", trust_env=False).json()["host"]
            peaks = {"start": peak_since_last_call(server.pid)}
            print(f"\nplan {host['total_bytes'] // MIB} MiB, of which {host['request_bytes'] // MIB} for requests")
            print(f"start: {peaks['start'] // MIB} MiB")
            each = loads()
            full_context = post(COMPLETE, prompt="a" * (CONTEXT - 1), max_tokens=1, echo=True, logprobs=5)
            for name, requests in {**each, "all": [request for load in each.values() for request in load]}.items():
                statuses, answers, seconds = asyncio.run(apply(port, requests))
                assert asyncio.run(until_served(port, full_context)) == 200, name
                peaks[name] = peak_since_last_call(server.pid)
                print(f"{name}: {peaks[name] // MIB} MiB {dict(statuses)}; small {dict(answers)} in {seconds:.2f} s")
                assert {*statuses} <= {200, 400, 429, 503, "open", "reset"}
                assert {*answers} <= {200, 429, 503}
            assert max(peaks.values()) <= host["total_bytes"], peaks
            server.terminate()
            assert server.wait(HANG_SECONDS) == 0
        finally:
            server.kill()
