from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxinfer import LLM, DoesNotFitError
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from jaxinfer.runtime.stages import cut_into_stages
from jaxinfer.runtime.startup import allocator_settings, compilation_count
from jaxinfer.runtime.step import PageMove, Step
from tests.scoring import ARCHITECTURES, assert_matches_transformers, expected, running, score, submit
from tests.tiny import write_tiny_model

LLAMA = ARCHITECTURES / "llama"


@pytest.mark.smoke
def test_swapped_pages_come_back_whole_in_other_places():
    case = expected("llama")
    ids = case["ids"][:48]
    with running(LLAMA, tensor_parallel_size=2, layout={"swap_page_counts": (4,)}) as runner:
        runner.warm_up()
        compilations = compilation_count()
        submit(runner, ids, 0, 32, pages=[7, 0]).result()
        runner.submit(Step([], [], swap_out=[PageMove(0, 7, 2), PageMove(0, 0, 0)])).result()
        submit(runner, ids[::-1], 0, 32, pages=[0, 7]).result()
        runner.submit(Step([], [], swap_in=[PageMove(0, 3, 2), PageMove(0, 7, 0)])).result()
        results = submit(runner, ids, 32, 47, pages=[3, 7, 1]).result()
        assert compilation_count() == compilations > 0
    np.testing.assert_allclose([result.logprob for result in results], case["logprobs"][32:47], rtol=0, atol=0.01)


@pytest.mark.smoke
def test_a_pipeline_of_tensor_parallel_groups_matches_transformers():
    assert_matches_transformers(LLAMA, expected("llama"), tensor_parallel_size=2, pipeline_parallel_size=2)


def test_compiling_does_not_grow_with_depth(tmp_path):
    description, plan = prepare(write_tiny_model(tmp_path, num_hidden_layers=30), EngineOptions())
    stages = cut_into_stages(description, plan.layout)
    assert len({stage.blueprint for stage in stages}) == 3
    assert sum(len(stage.blueprint.caches) for stage in stages) == 30


def test_the_pool_shrinks_if_the_compiler_needs_more_workspace_than_was_planned(caplog):
    case = expected("llama")
    with running(LLAMA, device_memory="1GiB", layout={"workspace_bytes": 0, "page_counts": (200,)}) as runner:
        page_bytes = 2 * 2 * 16 * 2 * 32 * 4
        assert (200 - runner.layout.page_counts[0]) * page_bytes >= runner.layout.workspace_bytes > 0
        assert "more workspace than was planned" in caplog.text
        np.testing.assert_allclose(score(runner, case["ids"]), case["logprobs"], rtol=0, atol=0.01)


def test_the_plan_of_a_loaded_model_has_the_pool_that_it_got():
    options = EngineOptions.parse(dtype="float32", device_memory="1GiB", max_model_len=64, enforce_eager=True)
    description, plan = prepare(LLAMA, options)
    short = replace(plan.layout, workspace_bytes=0, spare_bytes=0)
    with LLM.from_plan(description, replace(plan, layout=short), options, warm_up=False) as llm:
        assert llm.plan.kv_cache_tokens == 16 * llm.plan.layout.page_counts[0] < plan.kv_cache_tokens


def test_a_pool_that_cannot_shrink_is_refused():
    with (
        pytest.raises(DoesNotFitError, match="--max-num-batched-tokens"),
        running(LLAMA, device_memory="1GiB", layout={"workspace_bytes": 0, "page_counts": (5,)}),
    ):
        pass


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_sixteen_bit_activations_stay_near_float32(dtype):
    case = expected("llama")
    with running(LLAMA, dtype=dtype) as runner:
        assert 0 < np.abs(score(runner, case["ids"]) - case["logprobs"]).max() < 0.2


@pytest.mark.parametrize(
    ("budgets", "totals", "group_size", "share", "allocator"),
    [
        ([21], [24], 1, 21 / 24, "bfc"),
        ([21, 18], [24, 24], 2, 18 / 24, "bfc"),  # One card of the group also drives a desktop.
        ([21, 18], [24, 24], 1, 21 / 24, "cuda_async"),
        ([20, 10], [24, 12], 1, 20 / 24, "bfc"),
    ],
)
def test_no_card_is_given_an_arena_above_its_budget(budgets, totals, group_size, share, allocator):
    settings = allocator_settings([size * 2**30 for size in budgets], [size * 2**30 for size in totals], group_size)
    assert float(settings["XLA_CLIENT_MEM_FRACTION"]) == pytest.approx(share)
    assert settings["XLA_PYTHON_CLIENT_ALLOCATOR"] == allocator
    assert settings["XLA_PYTHON_CLIENT_PREALLOCATE"] == str(allocator == "bfc").lower()


def test_loading_copies_nothing_between_devices():
    """Such a copy hangs on cards whose peer-to-peer link is broken."""
    with jax.transfer_guard_device_to_device("disallow_explicit"), running(LLAMA, tensor_parallel_size=2):
        pass


def test_spare_budget_covers_unplanned_workspace_before_the_pool_does():
    with running(LLAMA, device_memory="1GiB", layout={"workspace_bytes": 0, "spare_bytes": 2**26}) as runner:
        assert runner.layout.page_counts == (8,)
