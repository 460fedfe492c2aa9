"""Every architecture with per-sequence state against transformers, however the engine happens to run it."""

from itertools import product

import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.planner.api import prepare
from tests.marks import slow_but
from tests.models.test_architectures import CROSSED, describe
from tests.scoring import ARCHITECTURES, assert_matches_transformers, expected, options_for, with_least_memory

RECURRENT = [name for name in CROSSED if any(pool.per_sequence for pool in describe(ARCHITECTURES / name).pools)]
TWINS = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "lfm2")
"""Their state is another's, so the ways in which the engine moves it are tried on that one."""
DISTINCT = [name for name in RECURRENT if name not in TWINS]
PARTED = [name for name in DISTINCT if describe(ARCHITECTURES / name).cuts]
GROWING = [
    name
    for name in DISTINCT
    if any(not (pool.per_sequence or pool.window) for pool in describe(ARCHITECTURES / name).pools)
]
"""With windows alone, a sequence has all the pages that it will need once it is admitted."""


def engine(name, options):
    return LLM.from_plan(*prepare(ARCHITECTURES / name, options), options, warm_up=False)


def generate(llm, prompts, max_tokens=1):
    params = SamplingParams(seed=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], params)


def picked(steps, ids):
    return [scores[token].logprob for scores, token in zip(steps, ids, strict=True)]


def prompt_scores(result):
    return picked(result.prompt_logprobs[1:], result.prompt_token_ids[1:])


def assert_prompts_match(results, case):
    """Those prompts that are not a start of the case are there to leave other values in the state."""
    for result in results:
        ids = list(result.prompt_token_ids)
        if ids == case["ids"][: len(ids)]:
            np.testing.assert_allclose(prompt_scores(result), case["logprobs"][: len(ids) - 1], rtol=0, atol=0.01)


def assert_replies_match_one_pass(llm, results):
    """The replies were computed a token at a time, and are now scored as part of a prompt, each on its own."""
    for result in results:
        (reply,) = result.outputs
        (again,) = generate(llm, [[*result.prompt_token_ids, *reply.token_ids]])
        whole = prompt_scores(again)[-len(reply.token_ids) :]
        np.testing.assert_allclose(picked(reply.logprobs, reply.token_ids), whole, rtol=0, atol=0.01)


@pytest.mark.parametrize("name", slow_but(RECURRENT, "qwen3_5_text"))
@pytest.mark.parametrize("step_tokens", slow_but([2, 7, 72], 2))
def test_chunks_of_any_size_and_then_decodes_match(name, step_tokens):
    assert_matches_transformers(ARCHITECTURES / name, expected(name), step_tokens=step_tokens, decoded=5)


@pytest.mark.parametrize(
    ("split", "name"),
    [
        pytest.param(*case, marks=() if case == (None, "qwen3_5_text") else pytest.mark.slow)
        for case in (*product([None, "tensor_parallel_size"], DISTINCT), *product(["pipeline_parallel_size"], PARTED))
    ],
)
def test_requests_that_share_steps_and_reuse_slots_match(name, split):
    case, ids = expected(name), expected(name)["ids"]
    prompts = [ids[:5], ids[40:], ids[:66], ids[:1], ids[9:12], ids[:30], ids[:2]]
    with engine(name, options_for(step_tokens=19, max_num_seqs=3, **({split: 2} if split else {}))) as llm:
        results = generate(llm, prompts, max_tokens=5)
        assert_prompts_match(results, case)
        assert_replies_match_one_pass(llm, results)


@pytest.mark.optimised
@pytest.mark.parametrize("name", slow_but(GROWING, "qwen3_5_text"))
@pytest.mark.parametrize("swap_gib", slow_but([0, 2**-10], 0))
def test_preempted_requests_match(name, swap_gib):
    case, ids = expected(name), expected(name)["ids"]
    options = options_for(step_tokens=19, max_num_seqs=3, swap_space=swap_gib, enable_prefix_caching=False)
    with engine(name, with_least_memory(ARCHITECTURES / name, options)) as llm:
        results = generate(llm, [ids[:14], ids[30:42], ids[:27]], max_tokens=36)
        assert llm.stats().preemptions_total > 0
        assert_prompts_match(results, case)
        assert_replies_match_one_pass(llm, results)


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTED)
def test_two_pipeline_stages_match(name):
    assert_matches_transformers(ARCHITECTURES / name, expected(name), step_tokens=19, pipeline_parallel_size=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("kernels", ["pallas", "reference"])
def test_the_other_back_ends_match(name, kernels):
    assert_matches_transformers(ARCHITECTURES / name, expected(name), step_tokens=37, decoded=2, kernels=kernels)


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT)
def test_weights_on_disk_match(name):
    assert_matches_transformers(ARCHITECTURES / name, expected(name), tier="disk", step_tokens=37, decoded=2)
