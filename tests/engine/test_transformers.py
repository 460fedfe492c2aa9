"""Real models in float32 against transformers, however the scheduler happens to run them."""

from dataclasses import replace

import pytest

from jaxinfer import LLM
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from tests.engine.expected import assert_matches_case, assert_matches_transformers, greedy, load_cases
from tests.real import real_model


@pytest.fixture(scope="module", params=["135M", pytest.param("360M", marks=pytest.mark.slow)])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def cramped(size):
    """Steps of 48 tokens, and a pool of ten pages with three of swap space."""
    options = EngineOptions.parse(
        dtype="float32", max_model_len=128, max_num_seqs=8, max_num_batched_tokens=48, enforce_eager=True
    )
    description, plan = prepare(real_model(size), options)
    plan = replace(plan, layout=replace(plan.layout, page_counts=(10,), swap_page_counts=(3,)))
    with LLM.from_plan(description, plan, options, warm_up=False) as llm:
        yield llm


def test_a_prompt_alone_and_in_one_piece_matches(cramped, size):
    case = load_cases(size)[2]
    (result,) = cramped.generate(case["prompt"], greedy())
    assert_matches_case(result, case)
    assert result.outputs[0].text == case["text"]


def test_a_mixed_batch_in_chunks_matches(cramped, size):
    assert_matches_transformers(cramped, size)


def test_a_prefix_hit_matches(cramped, size):
    case = load_cases(size)[-1]
    for max_tokens in (1, 8):
        (result,) = cramped.generate(case["prompt"], greedy(max_tokens, prompt_logprobs=None))
        assert_matches_case(result, case, max_tokens)
    assert result.num_cached_tokens >= 64


def test_preempted_requests_match(cramped, size):
    cases, before = load_cases(size)[:4] * 2, cramped.stats().preemptions_total
    for result, case in zip(cramped.generate([case["prompt"] for case in cases], greedy()), cases, strict=True):
        assert_matches_case(result, case)
    assert cramped.stats().preemptions_total > before
