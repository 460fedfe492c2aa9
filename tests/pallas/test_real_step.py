"""The engine's own step for large models, compiled for cards that are not here."""

import re
from math import prod
from pathlib import Path

import jax
import pytest

from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import plan_with
from jaxinfer.runtime.devices import Devices
from jaxinfer.runtime.loading import compiled_workspace_bytes
from jaxinfer.runtime.programs import Programs
from jaxinfer.units import GIB, MIB
from tests.gpus import absent_gpus, needs_cuda_plugin

pytestmark = needs_cuda_plugin
CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"
CAPABILITIES = [(7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0)]
BY_DEFAULT = [((7, 5), 2), ((8, 6), 4)]
HIDDEN, INNER = 8192, 28672


def compiled_step(model, capability, devices, **options):
    """Every card is given an A100's memory, since only the architecture is in question."""
    dtype = "bfloat16" if capability >= (8, 0) else "float16"
    options = {"gpus": f"{devices}xa100-80gb", "tensor_parallel_size": devices, "dtype": dtype} | options
    kernels = "pallas" if capability >= (8, 0) else "reference"
    layout = plan_with(CHECKPOINTS / model, EngineOptions.parse(kernels=kernels, **options)).layout
    assert {placement.tier for placement in layout.placements} == {"device"}
    return Programs(layout, Devices.on([absent_gpus(capability, devices)], layout))


def results_of(operation, program):
    """The number of values in each result of this kind of operation."""
    lines = re.findall(rf"= (.*?) {operation}(?:-start)?\(", program.as_text())
    return [prod(map(int, filter(None, re.search(r"\[([\d,]*)\]", line)[1].split(",")))) for line in lines]


@pytest.mark.parametrize(
    ("capability", "devices"),
    [
        pytest.param(
            capability,
            devices,
            marks=() if (capability, devices) in BY_DEFAULT else pytest.mark.slow,
            id="sm_{}{}x{}".format(*capability, devices),
        )
        for capability in CAPABILITIES
        for devices in (1, 2, 4)
    ],
)
def test_llama_70b_in_int4_updates_its_cache_in_place_and_never_widens_or_gathers_a_weight(capability, devices):
    programs = compiled_step("llama-3-70b", capability, devices, quantization="int4", max_model_len=8192)
    layout = programs.layout
    # A decode and a prompt take turns, so that every card and every number of devices meets both.
    tokens = layout.token_buckets[0] if (CAPABILITIES.index(capability) + devices // 2) % 2 else 128

    for program, stage in {call.program: call.stage for call in programs.body(tokens)[1:]}.items():
        cache_arrays = [array.piece for array in jax.tree.leaves(programs.states(stage.blueprint))]
        blocks, layer_values = len(stage.blueprint.state_numbers), prod(cache_arrays[0].shape) // 80
        memory = program.memory_analysis()
        assert memory.alias_size_in_bytes == sum(array.nbytes for array in cache_arrays)
        assert max(results_of("copy", program), default=0) < layer_values
        assert memory.temp_size_in_bytes < min(cache_arrays[0].nbytes // 80, 2 * HIDDEN * INNER // devices)
        assert results_of("all-reduce", program) == [tokens * HIDDEN] * (blocks if devices > 1 else 0)
        assert not results_of("all-gather", program)
        assert ("xla.gpu.triton" in program.as_text()) == (layout.kernels == "pallas")


@pytest.mark.slow
def test_mixtral_in_int4_needs_under_2_gib_of_workspace_for_32768_tokens_on_an_a100():
    programs = compiled_step("mixtral-8x7b-awq", (8, 0), 1, gpus="a100-40gb", max_model_len=32768)

    assert compiled_workspace_bytes([programs])[0] <= programs.layout.workspace_bytes < 2 * GIB


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama-3-8b-w4a16", "qwen3.6-35b-a3b"])
@pytest.mark.parametrize(("capability", "tokens"), [((8, 6), 1), ((9, 0), 1), ((8, 6), 16)], ids=str)
def test_a_decode_is_one_program_that_needs_no_host_and_copies_nothing_large(model, capability, tokens):
    options = {} if "w4a16" in model else {"quantization": "int4"}
    programs = compiled_step(model, capability, 1, max_model_len=8192, **options)
    calls, program = programs.whole(tokens)
    text, memory = program.as_text(), program.memory_analysis()
    states = {
        number: own
        for stage in programs.stages
        for number, own in zip(stage.states, programs.states(stage.blueprint), strict=True)
    }

    assert not calls
    assert len(jax.tree.leaves(program.args_info)) < 100
    assert not re.findall(r" (while|conditional|infeed|outfeed|send|recv)\(|callback|MoveToHost", text)
    assert memory.alias_size_in_bytes == sum(array.piece.nbytes for array in jax.tree.leaves(states))
    logits = tokens * programs.sampler.vocab_rows
    assert max(results_of("copy", program), default=0) <= logits
    # One layer's smallest matrix, widened, or one layer's cache would not fit in this.
    assert memory.temp_size_in_bytes < 4 * MIB + 32 * logits
