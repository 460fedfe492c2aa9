"""Real models in float32 against transformers, however the scheduler happens to run them."""

import pytest

from jaxinfer import LLM
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from tests.engine.expected import assert_matches_case, assert_matches_transformers, greedy, load_cases
from tests.real import real_model
from tests.scoring import with_least_memory

pytestmark = pytest.mark.optimised


@pytest.fixture(scope="module", params=["135M", pytest.param("360M", marks=pytest.mark.slow)])
def size(request):
    return request.param


@pytest.fixture(scope="module")
def cramped(size):
    """Steps of 48 tokens, and a pool of ten pages with a few of swap space."""
    shapes = {"max_model_len": 160, "max_num_seqs": 8, "max_num_batched_tokens": 48, "enforce_eager": True}
    options = EngineOptions.parse(dtype="float32", swap_space=2**-8, **shapes)
    options = with_least_memory(real_model(size), options)
    with LLM.from_plan(*prepare(real_model(size), options), options, warm_up=False) as llm:
        assert llm.plan.kv_cache_tokens == 160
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
