"""`prompt_cache_disk` on real models, one engine after another."""

import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxinfer
from jaxinfer import SamplingParams, UsageError
from jaxinfer.engine.speculation.mtp import MtpDrafter
from tests.marks import slow_but
from tests.scoring import ARCHITECTURES
from tests.tiny import write_tiny_model

PROMPT = np.random.default_rng(0).integers(3, 60, 100).tolist()
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
HYBRID = "qwen3_5_text"
CASES = {
    "plain": ("llama", {}),
    "recurrent": (HYBRID, {}),
    "windows": ("gemma3_text", {}),
    "int8": ("llama", {"kv_cache_dtype": "int8"}),
    "int4": ("llama", {"kv_cache_dtype": "int4"}),
    "fp8 and swap": ("llama", {"kv_cache_dtype": "fp8", "swap_space": 0.001}),
    "tp": (HYBRID, {"tensor_parallel_size": 2}),
    "pp": (HYBRID, {"pipeline_parallel_size": 2}),
    "offload": ("llama", {"device_memory": "256MiB", "cpu_offload_gb": 1, "swap_space": 0}),
    "draft": ("llama", {"speculative_config": {"model": str(ARCHITECTURES / "llama")}}),
    "mtp": (HYBRID, {"speculative_config": {"method": "mtp"}}),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxinfer.runtime.loading.cache_folder", lambda: tmp_path)
    return tmp_path / "prompts"


@pytest.fixture
def run(load, folder):
    def run(model, prompt=PROMPT, **options):
        with load(model, **{"prompt_cache_disk": "64MiB", "max_model_len": 128} | options) as llm:
            return llm.generate([prompt], GREEDY)[0]

    return run


def scores(result):
    choice = result.outputs[0]
    return [each[token_id].logprob for each, token_id in zip(choice.logprobs, choice.token_ids, strict=True)]


def assert_same(result, other):
    assert result.outputs[0].token_ids == other.outputs[0].token_ids
    np.testing.assert_allclose(scores(result), scores(other), rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", slow_but(CASES, "plain"))
def test_after_a_restart_a_prompt_comes_from_disk_with_the_same_tokens(run, case):
    name, options = CASES[case]
    first, second = (run(ARCHITECTURES / name, **options) for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 96)
    assert_same(first, second)


@pytest.mark.slow
def test_an_mtp_heads_pages_come_back_too(load, folder, monkeypatch):
    heads, usual = [], MtpDrafter.close

    def close(drafter):
        heads.append([np.array(array) for array in jax.tree.leaves(drafter._runner.states.arrays)])
        usual(drafter)

    monkeypatch.setattr(MtpDrafter, "close", close)
    for _ in range(2):
        with load(ARCHITECTURES / HYBRID, prompt_cache_disk="64MiB", **CASES["mtp"][1]) as llm:
            llm.generate([PROMPT], GREEDY)
    for computed, restored in zip(*heads, strict=True):
        assert computed[:6].all()
        np.testing.assert_array_equal(restored[:6], computed[:6])


@pytest.mark.slow
def test_other_weights_or_numerics_do_not_find_the_prompt(run, tmp_path):
    model = write_tiny_model(tmp_path / "model", max_position_embeddings=128)
    run(model)
    others = [{"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "fp8_e5m2"}, {"quantization": "int8"}]
    assert [run(model, **other).num_cached_tokens for other in (*others, {"max_model_len": 256})] == [0] * 4
    assert run(model, max_model_len=112, max_num_seqs=2).num_cached_tokens == 96

    weights = model / "model.safetensors"
    before = weights.stat()
    weights.write_bytes((write_tiny_model(tmp_path / "other", seed=1) / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(model).num_cached_tokens == 0


@pytest.mark.slow
def test_a_size_that_is_too_small_for_a_prompt_keeps_its_start(run, folder):
    run(ARCHITECTURES / "llama")
    page_bytes = -(-next(folder.glob("*-*")).stat().st_size // 4096) * 4096
    size = f"{3 * page_bytes // 1024}KiB"
    cached = [run(ARCHITECTURES / "llama", PROMPT[::-1], prompt_cache_disk=size).num_cached_tokens for _ in range(2)]
    assert (cached, len(list(folder.glob("*-*")))) == ([0, 3 * 16], 3)


KILLED = """
import os, signal, sys
from jaxinfer import LLM, SamplingParams
from jaxinfer.runtime import prompt_files

def open_or_die(path, mode, **settings):
    file = open(path, mode, **settings)
    if len(list(path.parent.glob("*-*"))) == 4:
        os.write(file.fileno(), b"half of a page")
        os.kill(os.getpid(), signal.SIGKILL)
    return file

prompt_files.open = open_or_die
llm = LLM(sys.argv[1], prompt_cache_disk="64MiB", dtype="float32", enforce_eager=True, max_model_len=128)
llm.generate([[int(each) for each in sys.argv[2:]]], SamplingParams(max_tokens=1))
"""


@pytest.mark.slow
def test_an_engine_that_is_killed_in_mid_write_keeps_what_it_had_written(run, folder):
    model, environment = ARCHITECTURES / "llama", os.environ | {"JAXINFER_CACHE_DIR": str(folder.parent)}
    command = [sys.executable, "-c", KILLED, model, *map(str, PROMPT)]
    assert subprocess.run(command, env=environment, check=False).returncode == -signal.SIGKILL
    after = run(model)
    assert after.num_cached_tokens == 4 * 16
    assert_same(after, run(model, prompt_cache_disk=0))


def test_the_plan_counts_the_buffers_and_the_disk():
    without, with_cache = (
        jaxinfer.plan(ARCHITECTURES / HYBRID, swap_space=0, prompt_cache_disk=size).to_json() for size in (0, "1GiB")
    )
    assert (without["disk"]["prompt_cache_bytes"], with_cache["disk"]["prompt_cache_bytes"]) == (0, 2**30)
    assert with_cache["host"]["swap_bytes"] > without["host"]["swap_bytes"] == 0


@pytest.mark.parametrize(
    ("option", "named"), [({"nnodes": 2}, "--nnodes"), ({"enable_prefix_caching": False}, "--no-enable-prefix-caching")]
)
def test_what_it_cannot_work_with_is_refused_by_name(option, named):
    with pytest.raises(UsageError, match=f"--prompt-cache-disk.*{named}"):
        jaxinfer.plan(ARCHITECTURES / "llama", prompt_cache_disk="1GiB", **option)
