"""A tiny model of each rig's kind is served with its flags, on virtual devices that offload the same kinds of part."""

import json
from dataclasses import replace

import numpy as np
import pytest

from jaxinfer import AsyncLLM
from jaxinfer.planner.api import plan_with
from jaxinfer.units import GIB
from tests import scoring
from tests.formats.gguf.fixtures import ARCHITECTURES, quantized_fixture
from tests.marks import slow_but
from tests.planner.shapes import kinds_in
from tests.rigs.rigs import RIGS
from tests.serve.live import LiveServer
from tests.tiny import write_tiny_model

FIXTURES = {
    "C": "exl2-mixed",
    "D-llama": "gptq-v2-4bit",
    "E": "awq-mixtral",
    "F": "gguf-llama-q5_1-split2",
    "G": "gguf-mixtral-iq3_xs-split5",
    "H": "gguf-command-r-q4_k_m",
    "J": "gguf-qwen35-q4_k_m",
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*self_attn*"]}
# Activations are rounded to int8, and the cache to float16, as they are by default on a CPU.
MEAN_ERROR = 0.1


def tiny_model(name, folder):
    """Its path, and its expected log-probabilities if its format's own tools gave them."""
    if stem := {"I": "qwen3-moe", "K": "qwen35moe"}.get(name):
        return ARCHITECTURES / f"{stem}.gguf", json.loads((ARCHITECTURES / f"{stem}.json").read_text())
    if name == "M":
        return scoring.ARCHITECTURES / "gpt_oss-mxfp4", scoring.expected("gpt_oss-mxfp4")
    if name in ("A", "B"):
        return write_tiny_model(folder), None
    if name == "N":
        settings = {"global_head_dim": 32, "attention_k_eq_v": True, "quantization_config": NVFP4}
        (write_tiny_model(folder, "gemma4_unified_text", **settings) / "model.safetensors").unlink()
        return folder, None
    if name.startswith("D-qwen"):
        write_tiny_model(folder, "qwen2", hidden_size=256, intermediate_size=512, quantization_config=GPTQ)
        (folder / "model.safetensors").unlink()
        return folder, None
    fixture = quantized_fixture(next(fixture for prefix, fixture in FIXTURES.items() if name.startswith(prefix)))
    model = min(fixture.glob("*.gguf")) if name == "F" else fixture
    return model, json.loads((fixture / "expected.json").read_text())


def scaled_plan(name, model):
    """Shrinks the devices, or what is offloaded by request, until the same kinds of part are on the host."""
    real, options = RIGS[name].plan(), RIGS[name].options
    # A tiny model has no room in its plan for steps of full size, nor its tests the time.
    options = replace(options, max_num_seqs=1, max_num_batched_tokens=64)
    if name.startswith(("D-qwen", "N")):
        options = replace(options, load_format="dummy")
    wanted = kinds_in(real, "host") & {"mlp", "experts", "attention"}
    options = replace(options, device_memory=(GIB,) * real.layout.tensor_parallel_size)
    plan = plan_with(model, options)
    while not wanted <= kinds_in(plan, "host"):
        options = replace(options, device_memory=(plan.usage.devices[0].total_bytes - 1,))
        plan = plan_with(model, options)
        plan.require_fit()
    return plan, options


@pytest.mark.parametrize("name", slow_but(RIGS, "B"))
def test_a_tiny_model_of_the_same_kind_is_served(name, tmp_path):
    model, expected = tiny_model(name, tmp_path)
    plan, options = scaled_plan(name, model)
    # Rig B's prompt is longer than its model's own context.
    ids = expected["ids"] if expected else [2 + index % 200 for index in range(300 if name == "B" else 40)]
    with AsyncLLM.from_plan(plan.description, plan, options, warm_up=False) as llm, LiveServer(llm) as server:
        reply = server.complete(ids, max_tokens=4, ignore_eos=True, echo=True, logprobs=0)
    logprobs = np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:])
    assert len(logprobs) == len(ids) + 3
    assert (logprobs > -100).all()
    # Past its own context a model's RoPE is scaled, which changes its numbers.
    if expected and plan.max_model_len <= plan.description.config.max_position_embeddings:
        assert np.abs(logprobs[:-4] - expected["logprobs"]).mean() < MEAN_ERROR
