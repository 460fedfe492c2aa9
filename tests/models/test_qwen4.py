"""What Qwen3.8-Flash-Next has beyond the tests that every architecture gets."""

import json

import numpy as np
import pytest

from jaxinfer import CheckpointError, SamplingParams
from jaxinfer.cli.main import main
from jaxinfer.models.checkpoints import describe_model, open_checkpoint
from jaxinfer.models.state import entry_bytes
from jaxinfer.options import EngineOptions
from jaxinfer.quant.encoding import PAGE_TOKENS
from tests.engine.test_mtp import MTP, always_guessing, head_scores, replies  # noqa: F401
from tests.formats.gguf.fixtures import ARCHITECTURES as GGUF_FILES
from tests.models.plain import loaded
from tests.models.test_architectures import describe, with_config
from tests.planner.shapes import CHECKPOINTS
from tests.scoring import ARCHITECTURES, assert_matches_transformers, expected, options_for, with_least_memory

TINY, GGUF = ARCHITECTURES / "qwen4_exp", GGUF_FILES / "qwen4exp.gguf"


@pytest.fixture(scope="module")
def real():
    return describe(CHECKPOINTS / "qwen3.8-flash-next")


def test_the_hash_and_the_shards_are_those_of_the_published_checkpoint(real):
    (table,) = (table for block in real.decoder.blocks for table in block.tables)
    hashing = table.row_numbers
    assert hashing.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert (hashing.sizes[0], hashing.sizes[-1], hashing.offsets[-1]) == (20000003, 20000171, 300001275)
    assert list(table.shapes.values()) == [(2500012, 160)] * 128


def test_the_index_adds_an_eighth_to_the_cache(real):
    paged = [state for state in real.states if not state.pool.per_sequence]
    assert sum(entry_bytes(state, "bfloat16", 1) for state in paged) == PAGE_TOKENS * 12 * 2 * (2 * 2 * 256 + 128)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_kv_heads": 2}, "indexer_kv_heads is 2"),
        ({"indexer_n_heads": None}, "indexer_n_heads is missing"),
        ({"indexer_compress_ratio": 3}, "indexer_compress_ratio is 3.*divisor of 16"),
        ({"indexer_budget": 18}, "indexer_budget is 18.*multiple of indexer_compress_ratio"),
        ({"output_gate_type": "gelu"}, "output_gate_type is 'gelu'"),
        ({"ple_layer_ids": [0]}, r"ple_layer_ids is \[0\].*count from 1"),
        ({"ple_embed_dim": 30}, "ple_embed_dim is 30.*4 n-gram heads"),
        ({"eos_token_id": None}, "eos_token_id is missing"),
        ({"split_ngram_parts": 2}, r"shard_0\.weight .* has the shape"),
        ({"mtp": {"layer_types": ["linear_attention"]}}, "mtp.layer_types"),
        ({"mtp": {"mtp_use_hidden_state_from_layer": 1}}, "mtp.mtp_use_hidden_state_from_layer is 1"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(changes, message, tmp_path):
    text = json.loads((TINY / "config-v4.json").read_text())["text_config"]
    folder = with_config(tmp_path, TINY.name, text_config=text | changes)
    with pytest.raises(CheckpointError, match=message):
        describe_model(open_checkpoint(folder, EngineOptions()), EngineOptions(), with_mtp=True)


@pytest.mark.slow
def test_a_converted_gguf_keeps_its_table_its_hash_and_its_head(tmp_path):
    case = json.loads(GGUF.with_suffix(".json").read_text())
    assert main(["convert", str(GGUF), str(tmp_path / "out")]) == 0
    np.testing.assert_allclose(head_scores(tmp_path / "out", case["ids"]), case["mtp_logprobs"], rtol=0, atol=0.01)


@pytest.mark.slow
def test_a_converted_checkpoint_matches_transformers(tmp_path):
    assert main(["convert", str(TINY), str(tmp_path / "out")]) == 0
    assert_matches_transformers(tmp_path / "out", expected(TINY.name))


@pytest.mark.slow
def test_a_reused_prefix_brings_its_index():
    case, params = expected(TINY.name), SamplingParams(max_tokens=1, temperature=0, logprobs=0)
    with loaded(TINY, options_for(step_tokens=40, enable_prefix_caching=True)) as llm:
        (computed,), (reused,) = (llm.generate(case["ids"][:71], params) for _ in range(2))
    assert computed.num_cached_tokens == 0 and reused.num_cached_tokens >= 32
    assert reused.outputs[0].cumulative_logprob == pytest.approx(computed.outputs[0].cumulative_logprob, abs=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("always_guessing")
def test_a_group_that_a_wrong_guess_finished_is_pooled_again_even_after_a_swap():
    guessed, stats = replies(TINY, with_least_memory(TINY, options_for(speculative_config=MTP, swap_space=2**-10)))
    assert guessed == replies(TINY, options_for(enforce_eager=False, max_num_seqs=1, step_tokens=16))[0]
    assert stats.preemptions_total > 0
    assert stats.draft_tokens_total > stats.accepted_draft_tokens_total
