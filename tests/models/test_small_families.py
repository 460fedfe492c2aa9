"""What the generic tests leave out of Granite, OLMo 2 and SmolLM3."""

import json
from pathlib import Path

import pytest

from jaxinfer import LLM, CheckpointError, SamplingParams
from jaxinfer.bench import perplexity
from tests.formats.gguf import fixtures
from tests.models.test_architectures import describe, with_config
from tests.real import real_repository
from tests.scoring import ARCHITECTURES, assert_matches_transformers, expected


@pytest.mark.slow
def test_a_norm_over_all_heads_counts_no_head_twice_where_devices_share_them():
    assert_matches_transformers(ARCHITECTURES / "olmo2", expected("olmo2"), tensor_parallel_size=8)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("olmo2", {"olmo2.attention.sliding_window": 16}, "OLMo 3"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "turns RoPE off"),
    ],
)
def test_a_gguf_of_a_relative_with_other_maths_is_refused(name, keys, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        fixtures.open_path(fixtures.rewrite(fixtures.ARCHITECTURES / f"{name}.gguf", tmp_path / "a.gguf", keys))


def test_a_list_of_layers_without_rope_that_is_too_short_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"no_rope_layers is \[1\]"):
        describe(with_config(tmp_path, "smollm3", no_rope_layers=[1]))


@pytest.mark.slow
def test_the_real_granite_moe_chats_and_has_the_perplexity_that_transformers_gives():
    case = json.loads((Path(__file__).parents[1] / "data/granite/expected.json").read_text())
    with LLM(real_repository(case["model"]), max_model_len=1024, max_num_seqs=1, enforce_eager=True) as llm:
        score = perplexity.score(llm, llm.tokenizer.encode(perplexity.BUNDLED_TEXT.read_text()))
        (result,) = llm.chat(case["messages"], SamplingParams(temperature=0, max_tokens=32))
    assert score.scored_tokens == case["scored_tokens"]
    assert score.perplexity == pytest.approx(case["perplexity"], rel=0.005)
    assert result.prompt_token_ids == case["prompt_token_ids"]
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == (case["answer"], "stop")
