"""A stderr that nobody reads costs log lines, and nothing else."""

import os
import re
import socket
import subprocess
import sys
import threading

import httpx
import pytest

from jaxinfer.serve.log import LossyStream
from tests.serve.live import wait_until


def test_every_line_is_either_written_whole_and_in_order_or_counted():
    reading, writing = os.pipe()
    stream = LossyStream(writing)
    for number in range(2000):
        print(number, "x" * 500, file=stream)
    dropped = stream.dropped_lines
    assert dropped > 1000
    wait_until(lambda: os.path.samestat(os.fstat(writing), os.stat(os.devnull)))  # Native code cannot block either.

    lines = []
    with open(reading) as pipe:
        reader = threading.Thread(target=lines.extend, args=[pipe])
        reader.start()
        wait_until(lambda: sum("x" in line for line in list(lines)) == 2000 - dropped)
        print("last", file=stream)
        stream.stop()
        os.close(writing)
        reader.join()
    numbers = [int(found[1]) for line in lines if (found := re.fullmatch(r"(\d+) x{500}\n", line))]
    assert numbers == sorted(numbers) and len(numbers) == 2000 - dropped
    assert sum(int(line.split()[1]) for line in lines if "were dropped" in line) == dropped
    assert lines[-1] == "last\n"


def test_lines_for_a_reader_that_has_gone_are_counted():
    reading, writing = os.pipe()
    os.close(reading)
    stream = LossyStream(writing)
    stream.write("one\ntwo\n")
    wait_until(lambda: stream.dropped_lines == 2)
    stream.stop()
    os.close(writing)


SCRIPTED_SERVER = """
import logging, sys, types
from jaxinfer.options import ServerOptions
from jaxinfer.serve.run import run
from tests.serve.scripted import ScriptedLLM
logging.getLogger("jaxinfer").addHandler(logging.StreamHandler())
logging.getLogger("jaxinfer").setLevel(logging.INFO)
llm = ScriptedLLM()
llm.plan.description = types.SimpleNamespace(pooling=types.SimpleNamespace(task="generate"))
llm.grammars = types.SimpleNamespace(prepare=lambda: None)
llm.close = lambda: print("closed", file=sys.stderr, flush=True)
run(lambda: llm, ServerOptions(port=0))
"""


@pytest.mark.slow
def test_server_whose_stderr_nobody_reads_keeps_answering_and_stops_on_sigterm():
    with subprocess.Popen([sys.executable, "-c", SCRIPTED_SERVER], stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(found[1]) for line in process.stderr if (found := re.search(r"http://\S+:(\d+)", line)))
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client:
                for _ in range(1200):
                    assert client.get("/" + " " * 100).status_code == 404
                for _ in range(200):  # uvicorn logs these itself.
                    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
                        connection.sendall(b"not HTTP\r\n\r\n")
                        assert connection.recv(100).startswith(b"HTTP/1.1 400")
                dropped = re.search(r"^jaxinfer_log_lines_dropped_total (\S+)", client.get("/metrics").text, re.M)
            assert float(dropped[1]) > 200
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
