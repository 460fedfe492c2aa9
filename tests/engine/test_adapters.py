"""LoRA adapters through the whole engine, against PEFT."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer import LLM, CheckpointError, LoRARequest, RequestError, SamplingParams, UsageError
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import plan_with, prepare
from jaxinfer.planner.problem import Job
from tests.scoring import TOKENS, expected
from tests.seeded import ARCHITECTURES

slow = pytest.mark.slow
ADAPTERS, BASE = Path(__file__).parents[1] / "data" / "adapters", ARCHITECTURES / "llama"
NAMES = ["all", "attention", "patterns"]
NAMED = {name: ADAPTERS / name for name in NAMES}
REQUESTS = [*(LoRARequest(name, number, ADAPTERS / name) for number, name in enumerate(NAMES, 1)), None]
SCORED = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
IDS = expected("llama")["ids"]


def by_peft(name):
    return json.loads((ADAPTERS / name / "expected.json").read_text()) if name else expected("llama")


@contextmanager
def loaded(model=BASE, **options):
    sizes = {"max_model_len": TOKENS + 8, "max_num_seqs": 4, "max_num_batched_tokens": 48, "enforce_eager": True}
    options = EngineOptions.parse(**{"dtype": "float32"} | sizes | options)
    with LLM.from_plan(*prepare(model, options), options, warm_up=False) as llm:
        yield llm


def prompt_scores(result):
    return [
        each[token].logprob for token, each in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]


def reply(result):
    own = result.outputs[0]
    return own.token_ids, pytest.approx(
        [each[token].logprob for token, each in zip(own.token_ids, own.logprobs, strict=True)], abs=1e-3
    )


def assert_match_peft(llm, requests=REQUESTS):
    for result, request in zip(
        llm.generate([IDS] * len(requests), SCORED, lora_request=requests), requests, strict=True
    ):
        wanted = by_peft(request and request.lora_name)["logprobs"]
        np.testing.assert_allclose(prompt_scores(result), wanted, rtol=0, atol=0.01)


def changed(tmp_path, name="all", tensors=lambda tensors: tensors, **settings):
    folder = Path(shutil.copytree(ADAPTERS / name, tmp_path / "adapter"))
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(tensors(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"tensor_parallel_size": 2, "enforce_eager": False, "max_num_batched_tokens": 64}, marks=slow),
        pytest.param({"device_memory": "1GiB", "cpu_offload_gb": 1}, marks=slow),
        pytest.param({"kernels": "pallas", "speculative_config": {"method": "ngram"}}, marks=slow),
    ],
    ids=str,
)
def test_a_batch_of_three_adapters_and_the_base_matches_peft_and_four_separate_runs(options):
    with loaded(lora_modules=NAMED, **options) as llm:
        assert_match_peft(llm)
        together = llm.generate([IDS[:9]] * 4, GREEDY, lora_request=REQUESTS)
        apart = [llm.generate(IDS[:9], GREEDY, lora_request=request)[0] for request in REQUESTS]
    assert [reply(each)[0] for each in together] == [reply(each)[0] for each in apart]
    assert [reply(each)[1].expected for each in together] == [reply(each)[1] for each in apart]
    assert len({tuple(each.outputs[0].token_ids) for each in apart}) == 4


@slow
@pytest.mark.parametrize("family", ["phi3", "gemma3", "gemma4", "qwen3_5", "qwen3_next", "deepseek_v3"])
@pytest.mark.parametrize("devices", [1, 2])
def test_other_families_match_peft(family, devices):
    case = by_peft(family)
    with loaded(ARCHITECTURES / family, lora_modules={"own": ADAPTERS / family}, tensor_parallel_size=devices) as llm:
        [result] = llm.generate(case["ids"], SCORED, lora_request=LoRARequest("own"))
    np.testing.assert_allclose(prompt_scores(result), case["logprobs"], rtol=0, atol=0.01)


@slow
@pytest.mark.parametrize(
    "options", [{}, {"device_memory": "1GiB", "cpu_offload_gb": 1, "tensor_parallel_size": 2}], ids=str
)
def test_more_adapters_than_slots_take_turns_and_compile_nothing(options):
    with loaded(enable_lora=True, max_loras=2, max_lora_rank=8, **options) as llm:
        assert_match_peft(llm, [None, None])
        assert_match_peft(llm, REQUESTS[:1])
        compiled = llm.stats().compilations_total
        for request in REQUESTS:
            assert_match_peft(llm, [request])
        assert llm.stats().compilations_total == compiled
        assert_match_peft(llm, REQUESTS * 2)


@slow
def test_the_prefix_cache_is_kept_apart_by_adapter_even_when_a_slot_is_used_again():
    with loaded(enable_lora=True, max_loras=1, max_model_len=256) as llm:
        cached = [llm.generate(IDS[:40], GREEDY, lora_request=each)[0].num_cached_tokens for each in REQUESTS * 2]
    assert cached == [0] * 4 + [32] * 4


@slow
def test_an_adapter_that_cannot_be_read_fails_only_its_own_request(tmp_path):
    broken = changed(tmp_path, tensors=lambda tensors: {name: each * np.nan for name, each in tensors.items()})
    with loaded(enable_lora=True, max_loras=1, max_lora_rank=5) as llm:
        failing = llm.submit(IDS[:9], GREEDY, lora_request=LoRARequest("broken", 9, broken))
        assert_match_peft(llm, [REQUESTS[0], None])
        with pytest.raises(RequestError, match="NaN"):
            failing.result()
        with pytest.raises(RequestError, match="has rank 8, and --max-lora-rank is 5"):
            llm.generate(IDS[:9], lora_request=REQUESTS[1])


@slow
def test_an_adapter_as_the_model_loads_its_base(tmp_path):
    folder = changed(tmp_path, base_model_name_or_path=str(BASE))
    with loaded(folder) as llm:
        assert llm.model_name == str(folder)
        np.testing.assert_allclose(prompt_scores(llm.generate(IDS, SCORED)[0]), by_peft("all")["logprobs"], atol=0.01)
    logits = np.asarray(jaxinfer.load_model(folder, dtype="float32")(np.array(IDS)))[:-1]
    logprobs = logits[np.arange(len(logits)), IDS[1:]] - np.log(np.exp(logits).sum(axis=1))
    np.testing.assert_allclose(logprobs, by_peft("all")["logprobs"], atol=0.01)


@slow
def test_an_adapter_over_a_quantized_base_is_the_same_adapter(tmp_path):
    """Quantizing to int8 moves the scores far less than the adapter does."""
    with loaded(lora_modules=NAMED, quantization="int8", dtype="auto") as llm:
        scores = np.array(prompt_scores(llm.generate(IDS, SCORED, lora_request=REQUESTS[0])[0]))
    error, effect = (np.abs(scores - by_peft(name)["logprobs"]).mean() for name in ("all", None))
    assert error < effect / 10


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, r"uses DoRA \(use_dora\)"),
        ({"peft_type": "IA3"}, "of the kind IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base's own weights"),
        ({"lora_alpha": "high"}, "must give numbers"),
        ({"tensors": renamed("layers.1.", "layers.9.")}, "changes model.layers.9.* another base"),
        ({"tensors": renamed("model.layers.0.mlp.up_proj", "lm_head")}, "changes lm_head"),
        ({"tensors": renamed("0.mlp.up_proj.lora_A", "0.mlp.up_proj.modules_to_save")}, "no factor of a projection"),
        (
            {"tensors": lambda all_: {k: v[:, :32].copy() if "lora_A" in k else v for k, v in all_.items()}},
            "another base",
        ),
    ],
    ids=range(8),
)
def test_an_adapter_of_another_kind_or_for_another_base_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(CheckpointError, match=f"(?=.*{tmp_path.name}).*{cause}"):
        jaxinfer.plan(BASE, lora_modules={"own": changed(tmp_path, **changes)})


def test_ranks_are_planned():
    def weights_bytes(**options):
        return jaxinfer.plan(BASE, **options).usage.devices[0].weights_bytes

    assert weights_bytes() < weights_bytes(enable_lora=True) < weights_bytes(enable_lora=True, max_lora_rank=64)
    assert "all (rank 4), attention (rank 8), patterns (rank 5)" in str(jaxinfer.plan(BASE, lora_modules=NAMED))
    with pytest.raises(UsageError, match="has rank 8, and --max-lora-rank is 4"):
        jaxinfer.plan(BASE, lora_modules=NAMED, max_lora_rank=4)


def test_a_command_without_requests_applies_its_one_adapter_and_refuses_several():
    def slots(**options):
        return plan_with(BASE, EngineOptions.parse(**options), Job()).description.adapters

    assert list(slots(lora_modules={"all": NAMED["all"]}).held) == [0]
    for options in ({"lora_modules": NAMED}, {"enable_lora": True}):
        with pytest.raises(UsageError, match="applies one adapter"):
            slots(**options)
