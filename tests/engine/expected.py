"""Compares an engine with what float32 transformers gave for a SmolLM2 model."""

import json
from pathlib import Path

import numpy as np

from jaxinfer import SamplingParams

TOLERANCE = 0.01


def load_cases(size):
    return json.loads((Path(__file__).parents[1] / "data" / "smollm2" / f"{size}.json").read_text())["cases"]


def greedy(max_tokens=16, prompt_logprobs=0):
    return SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=5, prompt_logprobs=prompt_logprobs
    )


def assert_matches_case(result, case, max_tokens=16):
    (choice,) = result.outputs
    assert result.prompt_token_ids == case["prompt_token_ids"]
    assert choice.token_ids == case["token_ids"][:max_tokens]
    top = [[score.logprob for score in scores.values()] for scores in choice.logprobs]
    np.testing.assert_allclose(top, case["top_logprobs"][:max_tokens], rtol=0, atol=TOLERANCE)
    if result.prompt_logprobs is not None:
        scored = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
        own = [scores[token_id].logprob for scores, token_id in scored]
        np.testing.assert_allclose(own, case["prompt_logprobs"][1:], rtol=0, atol=TOLERANCE)


def assert_matches_transformers(llm, size, max_tokens=16):
    """Runs every case in one batch. They fit in a context of 128 tokens."""
    cases = load_cases(size)
    results = llm.generate([case["prompt"] for case in cases], greedy(max_tokens))
    for result, case in zip(results, cases, strict=True):
        assert_matches_case(result, case, max_tokens)
