"""SmolLM2-135M has 9 heads and 3 KV heads, which few numbers of devices divide."""

import pytest

from jaxinfer import LLM
from tests.engine.expected import assert_matches_transformers
from tests.real import real_model

pytestmark = pytest.mark.optimised


def slow(**options):
    return pytest.param(options, marks=pytest.mark.slow)


def load(**options):
    return LLM(real_model("135M"), dtype="float32", max_model_len=128, enforce_eager=True, **options)


@pytest.mark.parametrize(
    "options",
    [
        slow(tensor_parallel_size=2),
        slow(tensor_parallel_size=4),
        slow(pipeline_parallel_size=3),
        slow(tensor_parallel_size=2, pipeline_parallel_size=2),
    ],
    ids=str,
)
def test_sharded_model_matches_transformers(options):
    with load(**options) as llm:
        assert len(llm.plan.to_json()["devices"]) > 1
        assert_matches_transformers(llm, "135M", max_tokens=4)


@pytest.mark.parametrize(
    "options", [slow(device_memory="150MiB"), slow(device_memory="260MiB,120MiB"), slow(cpu_offload_gb=10)], ids=str
)
def test_offloaded_model_matches_transformers_within_each_budget(options):
    """A virtual device that goes over its budget raises."""
    with load(**options) as llm:
        plan = llm.plan.to_json()
        assert plan["host"]["weights_bytes"] > 0 or len(plan["devices"]) > 1
        assert_matches_transformers(llm, "135M", max_tokens=4)
