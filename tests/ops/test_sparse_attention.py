"""Sparse attention on every back end. What no token chose is NaN, so a result shows that it was left out."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxinfer.ops import reference_choosing
from jaxinfer.ops.samples import AttentionUse, IndexUse
from jaxinfer.ops.sparse_attention import attend_sparsely
from jaxinfer.ops.trials import attention_trial, choosing_trial, find_fault
from jaxinfer.pallas import choosing
from jaxinfer.quant.kv import Sparsity
from tests.marks import slow_but
from tests.ops.attention_cases import CACHE_TYPES
from tests.ops.sparse_cases import HEAD_DIM, choosing_case, sparse_case

SPARSITY = Sparsity(group_tokens=4, chosen=5)
# A decode, a prompt that passes the budget, a short one, a chunk far past it, and a first token.
PROMPTS = [(1, 301), (19, 30), (9, 9), (6, 200), (1, 1)]
DECODES = [(1, 301), (1, 23), (2, 24), (1, 3)]


@pytest.fixture(params=slow_but(["native", "pallas", "reference"], "native"))
def backend(request):
    return request.param


def assert_attends(kernels, sequences, tokens, cache_type):
    arguments, expected, _ = sparse_case(sequences, tokens=tokens, cache_type=cache_type, sparsity=SPARSITY)
    attend = jax.jit(partial(attend_sparsely, kernels, scale=HEAD_DIM**-0.5, sparsity=SPARSITY))
    np.testing.assert_allclose(attend(*arguments), expected, rtol=0, atol=1e-4)
    return arguments[1]


@pytest.mark.parametrize("cache_type", slow_but(CACHE_TYPES, "float16"))
def test_a_decode_reads_only_the_keys_and_values_that_it_chose(kernels, cache_type):
    pages = assert_attends(kernels, DECODES, 8, cache_type)
    is_poison = (pages.arrays["values"].view(np.uint8) == 0xFF).all(axis=(1, 3))
    assert np.sum(~is_poison) == 21 + 23 + 24 + 3


def test_prompts_on_both_sides_of_the_budget_share_a_step(kernels):
    assert_attends(kernels, PROMPTS, 40, "float32")


@pytest.mark.parametrize(("index_heads", "chosen"), [(1, 1500), (5, 300)])
def test_groups_are_chosen_in_turns_and_tiles_and_the_earlier_wins_a_tie(kernels, monkeypatch, index_heads, chosen):
    """With one head, half of all scores are zero."""
    monkeypatch.setattr(reference_choosing, "MOST_SCORES", 5000)
    monkeypatch.setattr(choosing, "MOST_INDEX_SCORES", 5000)
    monkeypatch.setattr("jaxinfer.native.calls.MOST_RANK_BYTES", 40000)
    sparsity = Sparsity(2, chosen)
    arguments, expected = choosing_case("int8", rows=3, context=4400, sparsity=sparsity, index_heads=index_heads)
    np.testing.assert_array_equal(kernels.choose_groups(*jax.device_put(arguments), sparsity), expected)


@pytest.mark.slow
def test_the_start_up_trials_pass_in_16_bits(kernels):
    listed = attention_trial(AttentionUse(12, 1, 32, None, listed=True, cache_type="bfloat16"), 40, "bfloat16")
    index = choosing_trial(IndexUse(4, 128, Sparsity(4, 512), cache_type="bfloat16"), 4, "bfloat16")
    assert [find_fault(trial, kernels, jax.devices()[0]) for trial in (listed, index)] == [None, None]
