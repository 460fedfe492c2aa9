"""How the expert cache is sized, and which sizes are refused."""

import re

import pytest

from jaxinfer.errors import UsageError
from jaxinfer.units import GIB
from tests.planner.shapes import keywords_of, machine, planned, shape

# An expert of 3 x 2048 x 768 weights in 16 bits, in each of 6 layers.
SLOT_BYTES = 6 * 9 * 2**20


def plan_on(hardware, **options):
    return planned(shape("qwen3-30b-a3b", num_hidden_layers=6), hardware, **{"max_model_len": 4096} | options)


def weights_bytes(plan):
    return plan.usage.host.weights_bytes + sum(device.weights_bytes for device in plan.usage.devices)


@pytest.mark.parametrize("gpus", ["6GiB", "2x4GiB", "4GiB,3GiB"])
def test_the_cache_takes_the_room_of_whole_layers_and_the_host_holds_only_the_other_experts(gpus):
    cached, whole = (plan_on(machine(gpus), expert_cache=size) for size in (None, 0))
    assert not whole.layout.cached_parts and whole.to_json()["expected_expert_hit_rate"] is None
    first = cached.to_json()["devices"][0]
    assert 0 < first["expert_cache_bytes"] < first["weights_bytes"]
    assert weights_bytes(cached) == weights_bytes(whole) + SLOT_BYTES // 6 * len(cached.layout.cached_parts)
    assert f"expected to hold {cached.to_json()['expected_expert_hit_rate']:.0%}" in str(cached)


def test_a_model_that_fits_has_no_cache_unless_one_is_asked_for():
    assert not plan_on(machine("3090")).layout.cached_parts
    asked = plan_on(machine("3090"), expert_cache="1GiB")
    assert asked.usage.devices[0].expert_cache_bytes == GIB // SLOT_BYTES * SLOT_BYTES


def test_ram_caches_the_experts_on_disk_with_or_without_a_card():
    alone, beside = plan_on(machine(ram_gib=7)), plan_on(machine("6GiB", ram_gib=9))
    assert {(slots.device > 0, slots.disk > 0) for slots in alone.layout.cached_parts.values()} == {(False, True)}
    assert all(map(all, beside.layout.cached_parts.values()))
    assert alone.usage.devices[0].expert_cache_bytes and beside.usage.host.expert_cache_bytes
    assert alone.tokens_per_second > plan_on(machine(ram_gib=7), expert_cache=0).tokens_per_second


def test_a_disk_with_no_room_for_every_expert_gets_whole_layers():
    plan = plan_on(machine(ram_gib=7, disk_gib=6))
    assert plan.fits and plan.usage.disk_bytes and not plan.layout.cached_parts


@pytest.mark.parametrize("hardware", [machine("6GiB"), machine("3090"), machine(ram_gib=7), machine("6GiB", ram_gib=8)])
@pytest.mark.parametrize("size", ["100MiB", "1000GiB"])
def test_a_size_that_no_layer_can_use_is_refused_with_those_that_work(hardware, size):
    with pytest.raises(UsageError, match="--expert-cache") as refusal:
        plan_on(hardware, expert_cache=size)
    least, most = re.search(r"from (\w+) to (\w+),", str(refusal.value)).groups()
    assert least == f"{8 * SLOT_BYTES >> 20}MiB"
    assert plan_on(hardware, expert_cache=least).fits and plan_on(hardware, expert_cache=most).fits


def test_a_size_that_does_not_fit_is_refused_with_one_that_does():
    plan = plan_on(machine("6GiB"), expert_cache="6GiB")
    flags = next(each.flags for each in plan.suggestions if "--expert-cache" in each.flags)
    assert not plan.fits
    assert plan_on(machine("6GiB"), **keywords_of(flags)).usage.devices[0].expert_cache_bytes


def test_it_is_refused_by_name_for_a_dense_model_and_where_nothing_may_be_offloaded():
    with pytest.raises(UsageError, match="--expert-cache is for mixtures of experts"):
        planned("qwen3-8b", machine("3060"), expert_cache="1GiB")
    for other in ({"cpu_offload_gb": 0}, {"nnodes": 2}):
        with pytest.raises(UsageError, match="--expert-cache offloads"):
            plan_on(machine("3060"), expert_cache="1GiB", **other)
