"""`python -m jaxinfer.serve` as a process: how it starts and how it ends."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.tiny import write_tiny_model

LONG = {"prompt": [2, 3], "max_tokens": 2000, "ignore_eos": True, "stream": True}


@contextlib.contextmanager
def serving(model, *, entry=("-m", "jaxinfer.serve")):
    flags = [
        "--model",
        model,
        "--port",
        "0",
        "--enforce-eager",
        "--max-num-seqs",
        "1",
        "--max-num-batched-tokens",
        "16",
    ]
    environment = os.environ | {"JAXINFER_API_KEY": "secret"}
    with subprocess.Popen(
        [sys.executable, *entry, *flags], stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            with httpx.Client(base_url=url, headers={"x-api-key": "secret"}, timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


def signal_in_mid_stream(process, client, number):
    with client.stream("POST", "/v1/completions", json=LONG) as response:
        lines = response.iter_lines()
        next(lines)
        process.send_signal(number)
        return list(lines)[-2]


def test_sigterm_lets_the_running_request_finish_even_with_no_tokenizer(tmp_path):
    model = write_tiny_model(tmp_path, max_position_embeddings=2048)
    (model / "tokenizer.json").unlink()
    with serving(model) as (process, client):
        assert client.get("/plan", headers={"x-api-key": "other"}).status_code == 401
        assert client.get("/plan").json()["fits"]
        assert not psutil.Process(process.pid).children()
        assert "--tokenizer" in client.post("/v1/completions", json={"prompt": "Hi"}).text
        assert signal_in_mid_stream(process, client, signal.SIGTERM) == "data: [DONE]"
        assert process.wait(60) == 0
        assert "output=2000" in process.stderr.read()


@pytest.mark.slow
@pytest.mark.usefixtures("heeds_ctrl_c")
def test_ctrl_c_ends_the_running_request_and_leaves_no_traceback(model):
    with serving(model) as (process, client):
        assert "shutting down" in signal_in_mid_stream(process, client, signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()


HANGING_ENGINE = """
import os, sys, time
from jaxinfer.cli.main import main
from jaxinfer.engine.step_loop import StepLoop
os.environ["JAXINFER_STEP_TIMEOUT"] = "1"
StepLoop._submit = lambda *_: time.sleep(600)
sys.exit(main(["serve", *sys.argv[1:]]))
"""


@pytest.mark.slow
def test_step_that_hangs_fails_the_request_and_the_process(model):
    with serving(model, entry=("-c", HANGING_ENGINE)) as (process, client):
        assert client.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        assert process.wait(60) == 1
        assert "Traceback" not in process.stderr.read()
