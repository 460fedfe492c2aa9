"""Every real config in `checkpoints/` has transformers' parameters, plans, and compiles for real cards."""

import json
from math import prod
from pathlib import Path

import pytest

from jaxinfer.models.stored_weights import weights_of
from jaxinfer.runtime.devices import Devices
from jaxinfer.runtime.loading import compiled_workspace_bytes
from jaxinfer.runtime.programs import Programs
from tests.gpus import absent_gpus, needs_cuda_plugin
from tests.planner.shapes import machine, planned, shape

COUNTS = json.loads((Path(__file__).parents[1] / "data" / "parameter_counts.json").read_text())


def plan_for(name, gpu):
    options = {} if shape(name).checkpoint.quantization else {"quantization": "int4"}
    return planned(name, machine(gpu, ram_gib=256), max_model_len=8192, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(COUNTS))
def test_the_parameter_count_is_that_of_transformers(name):
    decoder = shape(name).decoder
    shapes = {
        source: sizes for each in (*weights_of(decoder), *decoder.tables) for source, sizes in each.shapes.items()
    }
    assert sum(map(prod, shapes.values())) == COUNTS[name]


@needs_cuda_plugin
@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "capability"), [("a6000", (8, 6)), ("h100", (9, 0))], ids=["sm_86", "sm_90"])
@pytest.mark.parametrize("name", sorted(COUNTS))
def test_the_largest_step_compiles_within_its_workspace(name, gpu, capability):
    layout = plan_for(name, gpu).layout
    programs = Programs(layout, Devices.on([absent_gpus(capability, 1)], layout))

    assert layout.usage.fits
    assert 0 < compiled_workspace_bytes([programs])[0] <= layout.workspace_bytes
