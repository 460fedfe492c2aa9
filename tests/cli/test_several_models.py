"""`--add-model`, `models` and `-dp`: their plan, and a real server."""

import json
import re
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import httpx
import psutil
import pytest

from jaxinfer.cli.main import main
from jaxinfer.serve.front.process import _environment
from tests.pooling import EXPECTED, FOLDER, assert_close
from tests.serve.front.stand_in import plan_of
from tests.serve.live import wait_until

CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"
CHAT, BERT, LLAMA = FOLDER / "qwen3-reranker", FOLDER / "bert", CHECKPOINTS / "llama-3-8b-w4a16"
THREE = [CHAT, "--add-model", f"a={BERT}", "--add-model", f"b={FOLDER / 'qwen3'}"]


@pytest.fixture
def planned(capsys):
    def plan(*words, status=0):
        assert main(["plan", *map(str, words), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return plan


def replicas_of(plan):
    return {model["name"]: model["replicas"] for model in plan["models"]}


def test_the_plan_says_which_models_fit_at_once(planned):
    roomy, tight = (planned(*THREE, "--host-memory", size, "--gpus", "3090") for size in ("32GiB", "5GiB"))

    assert roomy["together"] == [[str(CHAT), "a", "b"]]
    assert sorted(tight["together"]) == [list(pair) for pair in combinations([str(CHAT), "a", "b"], 2)]
    for plan in (roomy, tight):
        shares = {name: own["host"]["budget_bytes"] for name, [own] in replicas_of(plan).items()}
        assert all(sum(map(shares.get, names)) < plan["host"]["budget_bytes"] for names in plan["together"])
        assert all(each["total_bytes"] <= each["budget_bytes"] for each in (plan["host"], *plan["devices"]))


def test_a_model_that_would_fill_the_card_leaves_room_for_a_small_one(planned):
    alone = planned(LLAMA, "--gpus", "7GiB", "-gmu", "1")
    plan = planned(LLAMA, "--add-model", f"a={BERT}", "--gpus", "7GiB", "-gmu", "1")

    assert plan["together"] == [[str(LLAMA), "a"]]
    assert alone["kv_cache_tokens"] > plan["kv_cache_tokens"]


def test_replicas_and_models_spread_over_the_cards(planned, monkeypatch):
    def cards(*words):
        return [sorted(own["cards"] for own in each) for each in replicas_of(planned(LLAMA, *words)).values()]

    assert cards("-dp", 2, "-tp", 2, "--gpus", "4x3090") == [[[0, 1], [2, 3]]]
    assert cards("--add-model", f"b={LLAMA}", "--gpus", "2x3090") == [[[0]], [[1]]]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-abc,2")
    replica = plan_of("a", 1).models[0].replicas[0]
    replica = type(replica)(replica.options, (1, 2), None, {"platform": "cuda"})
    assert _environment(replica)["CUDA_VISIBLE_DEVICES"] == "GPU-abc,2"


def test_a_config_gives_each_model_its_options_and_the_rest_hold_where_they_can(planned, tmp_path):
    (config := tmp_path / "rig.yaml").write_text(f"""
        max-model-len: 256
        kv-cache-dtype: int8
        device: cpu
        models:
          chat: {{model: {CHAT}, quantization: int8, data-parallel-size: 2}}
          short: {{model: {CHAT}, max-model-len: 32}}
          search: {BERT}
        """)
    found = {
        name: (len(own), own[0]["max_model_len"], own[0]["quantization"], own[0]["kv_cache_dtype"])
        for name, own in replicas_of(planned("--config", config, "--host-memory", "8GiB")).items()
    }
    assert found == {
        "chat": (2, 256, "int8", "int8"),
        "short": (1, 32, None, "int8"),
        "search": (1, 80, None, "float32"),
    }
    chat = replicas_of(planned("--config", config, "--host-memory", "8GiB", "-dp", 1, "-q", "int4"))["chat"]
    assert [own["quantization"] for own in chat] == ["int4"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--add-model", "a"], 2, "takes NAME=MODEL"),
        (["--add-model", f"a={BERT}", "--add-model", f"a={CHAT}"], 2, "Two models are named 'a'"),
        (["--add-model", "a=/no/such/model"], 2, "a: There is no file or folder"),
        (["--models", '{"a": {"port": 1}}'], 2, "each name with its options"),
        (["--models", '{"a": {"model": "x", "port": 1}}'], 2, "a: --port is for the whole server"),
        (["--models", '{"a": {"model": "x", "dtyp": "half"}}'], 2, "Did you mean dtype"),
        (["-dp", "3", "--gpus", "2x3090"], 2, "needs 3 devices, and the number here is 2"),
        (["-dp", "2", "--nnodes", "2"], 2, "one host only"),
        (["-dp", "2", "--compare"], 2, "takes one model"),
        (["-dp", "4", "--host-memory", "1GiB"], 3, "does not fit 4 times"),
        (["-dp", "2", "--host-memory", "100MiB"], 3, "does not fit 2 times"),
        (["--add-model", f"a={BERT}", "--host-memory", "1MiB"], 3, "does not fit, even alone"),
        ([word for index in range(16) for word in ("--add-model", f"{index}=x")], 2, "a server takes 16"),
    ],
)
def test_what_cannot_be_served_is_refused(capsys, words, status, message):
    assert main(["plan", str(CHAT), *words]) == status
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_real_server_swaps_its_models_within_the_plan_and_leaves_no_process_even_if_killed():
    flags = ["--port", "0", "--enforce-eager", "--dtype", "float32", "--host-memory", "1GiB", "--device", "cpu"]
    command = [sys.executable, "-m", "jaxinfer", "serve", *map(str, THREE[:3]), *flags, "--max-model-len", "64"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            front = psutil.Process(process.pid)
            with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
                plan = client.get("/plan").json()
                assert plan["together"] == [[str(CHAT)], ["a"]]
                assert not front.children()
                assert not any("jaxlib" in each.path for each in front.memory_maps())

                reply = client.post("/v1/embeddings", json={"model": "a", "input": "Hi"}).json()
                assert_close(reply["data"][0]["embedding"], EXPECTED["bert"]["plain"][0])
                reply = client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 3, "ignore_eos": True})
                assert reply.json()["usage"]["completion_tokens"] == 3
                processes = front.children(recursive=True)
                assert len(front.children()) == 1
                assert sum(each.memory_info().rss for each in (front, *processes)) < plan["host"]["total_bytes"]
        finally:
            process.kill()
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes))
