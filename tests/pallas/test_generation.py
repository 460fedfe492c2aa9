"""Whole models on interpreted Pallas kernels."""

import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from tests.real import real_model
from tests.scoring import ARCHITECTURES, assert_matches_transformers, expected

pytestmark = pytest.mark.slow


def test_a_tiny_model_in_float32_matches_transformers():
    assert_matches_transformers(ARCHITECTURES / "llama", expected("llama"), decoded=2, kernels="pallas")


@pytest.mark.parametrize(("quantization", "devices"), [("int4", 1), ("int8", 2)])
def test_a_real_model_answers(quantization, devices):
    options = EngineOptions.parse(
        kernels="pallas", quantization=quantization, tensor_parallel_size=devices, max_model_len=64, max_num_seqs=1
    )
    with LLM.from_plan(*prepare(real_model("135M"), options), options, warm_up=False) as llm:
        [result] = llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=2))

    assert result.outputs[0].text == " Paris."
