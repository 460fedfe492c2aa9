"""Each rig's largest step is compiled at full size for its cards, and XLA's figures are set against the plan."""

from math import prod

import jax
import pytest

from jaxinfer.runtime import loading
from jaxinfer.runtime.devices import Devices
from jaxinfer.runtime.programs import Programs, workspace_bytes
from jaxinfer.units import MIB
from tests.gpus import absent_gpus, needs_cuda_plugin
from tests.marks import slow_but
from tests.pallas.test_real_step import results_of
from tests.planner.shapes import machine, planned
from tests.rigs.rigs import RIGS

pytestmark = needs_cuda_plugin


def compiled_workspace_bytes(plan):
    cards = absent_gpus(plan.usage.devices[0].device.gpu.capability, plan.layout.tensor_parallel_size)
    devices = Devices.on([cards], plan.layout)
    return loading.compiled_workspace_bytes([Programs(each, devices) for each in plan.layout.with_draft])[0]


def assert_workspace_is_tight(plan):
    compiled_bytes = compiled_workspace_bytes(plan)
    assert compiled_bytes <= plan.layout.workspace_bytes <= max(compiled_bytes + 256 * MIB, 1.3 * compiled_bytes)


@pytest.mark.slow
def test_the_workspace_of_rig_a_is_enough_and_little_more():
    assert_workspace_is_tight(RIGS["A"].plan())


@pytest.mark.slow
def test_the_workspace_of_llama_8b_in_int4_on_a_laptop_card_is_enough_and_little_more():
    assert_workspace_is_tight(planned("llama-3-8b-w4a16", machine("3050-laptop")))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0)], ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("bucket", [0, -1], ids=["decode", "largest"])
def test_rig_j_updates_its_state_in_place_and_within_its_workspace(capability, bucket):
    layout = RIGS["J"].plan().layout
    programs = Programs(layout, Devices.on([absent_gpus(capability, 1)], layout))

    calls = programs.body(layout.token_buckets[bucket])
    for program, stage in {call.program: call.stage for call in calls if call.stage.states}.items():
        arrays = [array.piece for array in jax.tree.leaves(programs.states(stage.blueprint))]
        assert program.memory_analysis().alias_size_in_bytes == sum(array.nbytes for array in arrays)
        assert not {prod(array.shape) for array in arrays if array.nbytes > MIB} & set(results_of("copy", program))
        assert workspace_bytes(program) <= layout.workspace_bytes


def assert_decodes_with_cached_experts(plan):
    """The card's part of a step of one token compiles, and neither it nor the host's copies the slots."""
    layout = plan.layout
    cards = absent_gpus(plan.usage.devices[0].device.gpu.capability)
    calls = Programs(layout, Devices.on([cards], layout)).body(1)
    mixes = [call.mixes for call in calls if call.mixes]
    assert len(mixes) == len(layout.cached_parts) > 0
    assert {tuple(mix.group.tracing_device.platform == "cpu" for mix in each) for each in mixes} == {(False, True)}
    expert_bytes = max(part.expert_bytes for part in layout.parts)
    assert max(workspace_bytes(mix.program) for each in mixes for mix in each) < expert_bytes


@pytest.mark.slow
def test_a_decode_with_an_expert_cache_compiles_for_its_card():
    assert_decodes_with_cached_experts(RIGS["M"].plan())


@pytest.mark.parametrize("name", slow_but(RIGS))
def test_what_xla_reports_fits_the_plan(name):
    plan = RIGS[name].plan()
    assert 0 < compiled_workspace_bytes(plan) <= plan.layout.workspace_bytes
