"""Where the vision tower goes, on the shapes of real models."""

from functools import cache

import pytest

from jaxinfer import UsageError
from jaxinfer.models.additions import describe_stored
from jaxinfer.models.checkpoints import open_checkpoint
from jaxinfer.options import EngineOptions
from jaxinfer.planner.problem import Job
from jaxinfer.planner.vision import tower_workspace_bytes
from jaxinfer.runtime.devices import Devices
from jaxinfer.runtime.jax_setup import start_devices
from jaxinfer.runtime.ledger import Ledger, workspace_bytes
from jaxinfer.runtime.programs import Programs
from jaxinfer.runtime.tower import TowerRunner
from jaxinfer.units import MIB
from tests.gpus import absent_gpus, needs_cuda_plugin
from tests.planner.shapes import CHECKPOINTS, machine, planned

QWEN, GEMMA = "qwen3.8-27b", "gemma-4-31b"


@cache
def seeing(name):
    return describe_stored(open_checkpoint(CHECKPOINTS / name, EngineOptions()), EngineOptions())


def given_up(plan):
    return plan.max_model_len, plan.layout.placements, plan.layout.token_buckets


@pytest.mark.parametrize(
    ("gpus", "ram_gib", "place"), [("h100", 64, "device"), ("3090", 32, "host"), ("3090", 5.5, None)]
)
def test_the_tower_takes_nothing_from_the_language_model(gpus, ram_gib, place):
    plan, blind = (planned(model, machine(gpus, ram_gib), quantization="int4") for model in (seeing(QWEN), QWEN))
    assert plan.fits and given_up(plan) == given_up(blind)
    assert (plan.to_json()["vision"] or {}).get("place") == place
    assert ("tower is left out" in str(plan)) == (place is None)


def test_a_limit_on_images_makes_room_for_the_tower_at_a_cost_in_context():
    options = {"quantization": "int4", "cpu_offload_gb": 0}
    free, insisting = (
        planned(seeing(QWEN), machine("3090"), **options, **more) for more in ({}, {"limit_mm_per_prompt": 2})
    )
    assert free.layout.tower is None
    assert insisting.fits and insisting.max_model_len < free.max_model_len
    assert insisting.usage.devices[0].tower_bytes == insisting.to_json()["vision"]["weights_bytes"] > 800 * MIB


def test_a_card_that_its_context_fills_leaves_the_tower_to_the_host_unless_it_is_asked_for():
    free, insisting = (
        planned(seeing(GEMMA), machine("3090"), quantization="int4", limit_mm_per_prompt=limit) for limit in (None, 4)
    )
    assert (free.layout.tower_place, insisting.layout.tower_place) == ("host", 0)


def test_a_step_must_hold_an_image_that_is_seen_whole():
    options = {"quantization": "int4", "max_num_batched_tokens": 256}
    assert "a step is smaller than an image" in str(planned(seeing(GEMMA), machine("h100"), **options))
    with pytest.raises(UsageError, match="--max-num-batched-tokens to 280"):
        planned(seeing(GEMMA), machine("h100"), limit_mm_per_prompt=1, **options)


def test_a_job_of_text_loads_no_tower():
    assert planned(seeing(QWEN), machine("h100"), Job(prompt_tokens=(9,)), quantization="int4").layout.tower is None


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN, GEMMA])
@pytest.mark.parametrize(
    "gpus", ["", pytest.param("h100", marks=needs_cuda_plugin), pytest.param("a100-80gb", marks=needs_cuda_plugin)]
)
def test_a_real_tower_compiles_within_its_workspace(name, gpus):
    layout = planned(seeing(name), machine(gpus), quantization="int4", max_model_len=4096).layout
    gpu = layout.groups[0][0].gpu
    devices = Devices.on([absent_gpus(gpu.capability)] if gpu else start_devices(layout), layout)
    programs = TowerRunner(layout, devices, Ledger(layout, devices.groups)).programs(layout.tower.token_buckets[-1])
    compiled_bytes = max(map(workspace_bytes, programs))
    assert compiled_bytes <= tower_workspace_bytes(layout, layout.tower) <= 3 * compiled_bytes


@pytest.mark.slow
@needs_cuda_plugin
def test_a_step_that_sees_images_whole_compiles_for_a_card():
    layout = planned(seeing(GEMMA), machine("a100-80gb"), quantization="int4", max_model_len=4096).layout
    programs, tokens = Programs(layout, Devices.on([absent_gpus((8, 0))], layout)), layout.token_buckets[-1]
    assert programs.batch_format.has_horizons
    assert workspace_bytes(programs.insert_images(tokens)) <= layout.workspace_bytes
