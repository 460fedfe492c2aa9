"""What holds for any model on any machine."""

from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from jaxinfer.errors import UsageError
from jaxinfer.hardware.gpus import KNOWN_GPUS
from jaxinfer.options import EngineOptions
from jaxinfer.planner.plan import make_plan
from jaxinfer.planner.problem import Problem
from jaxinfer.planner.search import solve
from jaxinfer.units import GIB, MIB
from tests.planner.shapes import described, keywords_of, machine


def sizes(least, most):
    """Even on a logarithmic scale."""
    return st.integers(0, 1000).map(lambda step: int(least * (most / least) ** (step / 1000)))


def sometimes(*values):
    return st.sampled_from([None] * 3 * len(values) + list(values))


@st.composite
def models(draw):
    kv_heads, hidden = draw(st.sampled_from([1, 2, 3, 8])), draw(st.sampled_from([576, 2048, 8192]))
    return described(
        {
            "model_type": draw(st.sampled_from(["llama", "mistral", "mixtral"])),
            "hidden_size": hidden,
            "intermediate_size": hidden * draw(st.sampled_from([1, 4])),
            "num_hidden_layers": draw(st.integers(1, 8)),
            "num_attention_heads": kv_heads * draw(st.sampled_from([1, 4])),
            "num_key_value_heads": kv_heads,
            "head_dim": 128,
            "vocab_size": draw(st.sampled_from([1000, 32000, 250000])),
            "max_position_embeddings": draw(st.sampled_from([100, 4096, 40000, 1_000_000])),
            "tie_word_embeddings": draw(st.booleans()),
            "sliding_window": draw(sometimes(2048)),
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
        }
    )


@st.composite
def machines(draw):
    cards = st.tuples(st.sampled_from(["3090", "3090", "t4"]), sizes(300 * MIB, 14 * GIB))
    gpus = [replace(KNOWN_GPUS[name], free_bytes=free) for name, free in draw(st.lists(cards, max_size=3))]
    return machine(gpus, draw(sizes(500 * MIB, 32 * GIB)) / GIB, draw(st.sampled_from([0, 2, 1000])))


typed_options = st.fixed_dictionaries(
    {
        "quantization": sometimes("int4", "auto"),
        "max_model_len": sometimes(1000, 200_000),
        "max_num_seqs": sometimes(1, 300),
        "max_num_batched_tokens": sometimes(8, 8192),
        "tensor_parallel_size": sometimes(2),
        "pipeline_parallel_size": sometimes(2),
        "cpu_offload_gb": sometimes(0, 0.5, 100),
        "swap_space": sometimes(4),
        "expert_cache": sometimes("0", "700MiB"),
        "device_memory": sometimes(("200MiB",), ("3GiB", "500MiB")),
    }
)


def check_plan(model, hardware, typed, growth):
    if typed.get("cpu_offload_gb") == 0:  # A cache of experts offloads, so the two are refused together.
        typed = {name: value for name, value in typed.items() if name != "expert_cache"}
    options = EngineOptions.parse(**typed)
    try:
        plan = make_plan(Problem(model, hardware, options))
    except UsageError:
        reject()
    for flags in plan.to_json()["suggestions"]:
        changed = options.updated(**keywords_of(flags))
        on = replace(hardware, gpus=()) if changed.device == "cpu" else hardware
        assert solve(Problem(model, on, changed)).usage.fits, flags
    if plan.fits:
        assert_within_budgets(plan, hardware, options)
        assert_honoured(plan, options)
        for more_hardware, more_options in with_more_memory(hardware, options, growth):
            assert solve(Problem(model, more_hardware, more_options)).usage.fits


def assert_within_budgets(plan, hardware, options):
    report = plan.to_json()
    for device in report["devices"]:
        held = device["weights_bytes"] + device["kv_cache_bytes"] + device["workspace_bytes"]
        assert held <= device["total_bytes"] <= device["budget_bytes"]
        if hardware.gpus:
            assert device["budget_bytes"] <= hardware.gpus[device["index"]].free_bytes
    assert report["host"]["total_bytes"] <= hardware.host.available_bytes
    assert report["disk"]["weights_bytes"] <= hardware.host.disk_free_bytes
    assert plan.max_model_len <= plan.kv_cache_tokens <= plan.layout.max_num_seqs * plan.max_model_len

    shards = plan.layout.tensor_parallel_size
    model_bytes = shards * sum(
        part.weight_bytes for part in plan.description.parts(shards)[plan.description.config.tied_head :]
    )
    held_bytes = sum(tier["weights_bytes"] for tier in (*report["devices"], report["host"], report["disk"]))
    assert held_bytes + report["disk"]["checkpoint_bytes"] + report["disk"]["table_bytes"] >= model_bytes
    groups = [placement.group for placement in plan.layout.placements]
    assert groups == sorted(groups)
    assert set(groups) == set(range(plan.layout.pipeline_parallel_size))


def assert_honoured(plan, options):
    report = plan.to_json()
    for name in options.declared().keys() & report.keys() - {"quantization", "dtype", "kv_cache_dtype", "kernels"}:
        assert getattr(options, name) in (None, report[name]), name
    if options.cpu_offload_gb == 0:
        assert plan.usage.offloaded_bytes == 0


def with_more_memory(hardware, options, growth):
    host = hardware.host
    yield replace(hardware, host=replace(host, available_bytes=int(host.available_bytes * growth))), options
    yield replace(hardware, host=replace(host, disk_free_bytes=int(host.disk_free_bytes * growth))), options
    for index, gpu in enumerate(hardware.gpus):
        larger = replace(gpu, free_bytes=int(gpu.free_bytes * growth))
        yield replace(hardware, gpus=(*hardware.gpus[:index], larger, *hardware.gpus[index + 1 :])), options
    if options.device_memory:
        yield hardware, replace(options, device_memory=tuple(int(size * growth) for size in options.device_memory))


def for_random_cases(count):
    cases = given(models(), machines(), typed_options, st.sampled_from([1.02, 1.3, 4]))
    limits = settings(max_examples=count, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    return lambda test: limits(cases(test))


@for_random_cases(20)
def test_a_fit_is_within_every_budget_suggestions_fit_and_more_memory_never_hurts(model, hardware, typed, growth):
    check_plan(model, hardware, typed, growth)


@pytest.mark.slow
@for_random_cases(600)
def test_the_same_holds_for_many_more_cases(model, hardware, typed, growth):
    check_plan(model, hardware, typed, growth)
