"""Two processes on loopback, as two hosts."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import pytest

from jaxinfer import LLM, SamplingParams
from tests.tiny import write_tiny_model

OPTIONS = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 2, "enforce_eager": True}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


class Hosts:
    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, model, *flags):
        if (rank := len(self.processes)) == 0:
            self.master_port, self.port = free_port(), free_port()
            self.url = f"http://127.0.0.1:{self.port}"
        options = OPTIONS | {"nnodes": 2, "node_rank": rank, "master_port": self.master_port, "port": self.port}
        command = [sys.executable, "-m", "jaxinfer.serve", "--model", str(model), "-tp", "2"]
        command += [f"--{name}={value}" for name, value in options.items()]
        environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
        with (self.folder / f"{rank}.log").open("w") as log:
            self.processes.append(subprocess.Popen([*command, *flags], stderr=log, env=environment))

    def serve(self, model):
        self.start(model)
        self.start(model)
        while all(process.poll() is None for process in self.processes):
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", trust_env=False).status_code == 200:
                    return
            time.sleep(0.2)
        pytest.fail(self.log(0) + self.log(1))

    def kill(self):
        while self.processes:
            (process := self.processes.pop()).kill()
            process.wait()

    def log(self, rank):
        return (self.folder / f"{rank}.log").read_text()


@pytest.fixture
def hosts(tmp_path):
    hosts = Hosts(tmp_path)
    yield hosts
    hosts.kill()


@pytest.mark.smoke
def test_two_hosts_serve_the_same_tokens_as_one_and_rank_0_reports_a_loss(hosts, model):
    with LLM(model, **OPTIONS) as llm:
        (alone,) = llm.generate("Hello there", SamplingParams(temperature=0, max_tokens=12, logprobs=0))[0].outputs
    hosts.serve(model)
    request = {"prompt": "Hello there", "temperature": 0, "max_tokens": 12, "logprobs": 0}
    (choice,) = httpx.post(f"{hosts.url}/v1/completions", json=request, timeout=120, trust_env=False).json()["choices"]
    assert choice["text"] == alone.text
    logprobs = [scores[token].logprob for scores, token in zip(alone.logprobs, alone.token_ids, strict=True)]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-4)

    hosts.processes[1].kill()
    assert hosts.processes[0].wait(60) == 1
    assert "Lost the host of rank 1" in hosts.log(0)


@pytest.mark.slow
@pytest.mark.smoke
def test_hosts_start_again_though_only_rank_0_has_kept_its_programs(hosts, model, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE_DIR", str(tmp_path / "cache"))
    request, texts = {"prompt": "Hello there", "temperature": 0, "max_tokens": 4}, []
    for _ in range(2):
        hosts.serve(model)
        reply = httpx.post(f"{hosts.url}/v1/completions", json=request, timeout=120, trust_env=False)
        texts.append(reply.json()["choices"][0]["text"])
        hosts.kill()
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_killing_rank_0_ends_the_other(hosts, model):
    hosts.serve(model)
    hosts.processes[0].kill()
    assert hosts.processes[1].wait(60) != 0


@pytest.mark.slow
def test_stopping_rank_0_ends_both_cleanly(hosts, model):
    hosts.serve(model)
    hosts.processes[0].terminate()
    assert [process.wait(60) for process in hosts.processes] == [0, 0]


@pytest.mark.parametrize(
    ("seed", "flags", "named"),
    [(1, [], "the model's weights"), pytest.param(0, ["--dtype", "bfloat16"], "--dtype", marks=pytest.mark.slow)],
)
def test_hosts_that_disagree_are_refused(hosts, model, tmp_path, seed, flags, named):
    hosts.start(model)
    hosts.start(write_tiny_model(tmp_path / "other", seed=seed), *flags)
    for rank, process in enumerate(hosts.processes):
        assert process.wait(120) == 2
        assert f"The hosts disagree on {named}" in hosts.log(rank)
