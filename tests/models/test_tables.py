"""A table of hashed n-grams stays in its files, and gives each token its rows however the engine runs."""

import json
import shutil
import threading
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer import SamplingParams
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.errors import CheckpointError, UsageError
from jaxinfer.formats.converted import write_converted
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures import ARCHITECTURES
from jaxinfer.models.architectures.llama import pre_norm_decoder
from jaxinfer.models.attention import Attention
from jaxinfer.models.block import Block
from jaxinfer.models.feed_forward import gated_mlp
from jaxinfer.models.rope import read_rope
from jaxinfer.models.tables import Table, TableReader
from jaxinfer.planner.api import plan_with
from jaxinfer.planner.layout import Layout
from tests.models import plain
from tests.models.plain import TEXT, TOLERANCE, assert_generates_as, loaded
from tests.scoring import options_for
from tests.tiny import write_tiny_model

ROWS, WIDTH, SHARDS = 1001, 32, 3
MULTIPLIERS = (2**45 + 7, 2**44 + 31, 2**43 + 101)
SLOW = pytest.mark.slow


@dataclass(frozen=True)
class Hashes:
    rows: int

    def __call__(self, windows):
        first, second, own = (windows * MULTIPLIERS).T
        return np.stack([second ^ own, first ^ second ^ own], axis=1) % self.rows


class AddNgrams(Block):
    def __init__(self, config, scope):
        rows = config.fields.count("ngrams")
        sources = tuple(f"{scope}.shard_{index}.weight" for index in range(SHARDS))
        self.tables = (Table(sources, rows, WIDTH, Hashes(rows), rows_per_token=2, look_back=2),)

    def __call__(self, x, state, batch):
        return batch.table_rows(self.tables[0]).astype(x.dtype), None


def build(config):
    return pre_norm_decoder(
        config,
        lambda scope, layer: AddNgrams(config, scope) if layer else Attention(config, scope, read_rope(config)),
        lambda scope, _: gated_mlp(config, scope),
    )


def forward(weights, ids):
    table = np.concatenate([weights[f"model.layers.1.self_attn.shard_{index}.weight"] for index in range(SHARDS)])
    padded, rows = [-1, -1, *map(int, ids)], []
    for position in range(len(ids)):
        first, second, own = (token * by for token, by in zip(padded[position:], MULTIPLIERS, strict=False))
        rows.append([*table[(second ^ own) % ROWS], *table[(first ^ second ^ own) % ROWS]])

    x = weights["model.embed_tokens.weight"][ids]
    for layer in range(2):
        scope = f"model.layers.{layer}"
        normed = plain.normed(x, weights[f"{scope}.input_layernorm.weight"])
        x = x + (rows if layer else plain.attention(weights, f"{scope}.self_attn", normed, 16)[0])
        normed = plain.normed(x, weights[f"{scope}.post_attention_layernorm.weight"])
        x = x + plain.gated_mlp(weights, f"{scope}.mlp", normed)
    return plain.normed(x, weights["model.norm.weight"]) @ weights["lm_head.weight"].T


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "ngrams", Architecture(build))
    monkeypatch.setattr("jaxinfer.runtime.weights.store.cache_folder", lambda: tmp_path / "cache")
    return write_tiny_model(tmp_path / "model", "ngrams", ngrams=ROWS)


@pytest.fixture
def oracle(folder):
    return partial(
        forward, {name: each.astype(float) for name, each in load_file(folder / "model.safetensors").items()}
    )


def awkward(**options):
    return options_for(**{"step_tokens": 13, "max_num_seqs": 3} | options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=SLOW),
        pytest.param({"tier": "host"}, marks=SLOW),
        pytest.param({"tier": "disk"}, marks=SLOW),
    ],
    ids=["resident", "tp-pp", "host", "disk"],
)
def test_tokens_get_their_rows_even_from_files_that_were_deleted(folder, oracle, options):
    with loaded(folder, awkward(**options)) as llm:
        shutil.rmtree(folder)
        assert_generates_as(oracle, llm)


@SLOW
def test_whole_steps_that_run_ahead_wait_for_their_tokens(folder, oracle, monkeypatch):
    pending, expect = [], Scheduler.expect
    monkeypatch.setattr(Layout, "runs_ahead", True)
    monkeypatch.setattr(Scheduler, "expect", lambda *arguments: pending.append(1) or expect(*arguments))
    with loaded(folder, awkward(enforce_eager=False, max_num_seqs=2, step_tokens=4)) as llm:
        assert_generates_as(oracle, llm)
    assert pending


@SLOW
def test_guesses_and_reused_prefixes_look_back_at_the_right_tokens(folder, oracle, monkeypatch):
    monkeypatch.setattr("jaxinfer.engine.costs.CostCurve.at_least", lambda self, tokens: 1.0)
    guessing = {"method": "ngram", "prompt_lookup_min": 1}
    with loaded(folder, awkward(speculative_config=guessing, enable_prefix_caching=True)) as llm:
        assert_generates_as(oracle, llm, tokens=30)
        assert llm.stats().draft_tokens_total > 0
        [result] = llm.generate(TEXT[:33], SamplingParams(temperature=0, max_tokens=1, logprobs=0))
    assert result.num_cached_tokens == 32
    expected = plain.log_softmax(oracle(TEXT[:33]))[-1, result.outputs[0].token_ids[0]]
    assert result.outputs[0].cumulative_logprob == pytest.approx(expected, abs=TOLERANCE)


@SLOW
def test_only_a_prompts_first_chunk_waits_for_the_disk(folder, monkeypatch):
    counts, read = {True: 0, False: 0}, TableReader.read

    def counting(reader, numbers):
        counts[threading.current_thread().name.startswith("jaxinfer-rows")] += len(numbers)
        return read(reader, numbers)

    with loaded(folder, awkward()) as llm:
        monkeypatch.setattr(TableReader, "read", counting)
        llm.generate(TEXT[:60], SamplingParams(max_tokens=1))
    assert 0 < counts[False] <= 2 * 13 < counts[True] <= 2 * 47


@SLOW
def test_a_converted_table_is_as_it_was_and_the_module_reads_it_under_jit(folder, oracle, tmp_path):
    write_converted(plan_with(folder, awkward()).description.checkpoint, tmp_path / "converted")
    model = jaxinfer.load_model(tmp_path / "converted", dtype="float32", tensor_parallel_size=2)
    ids = np.reshape(TEXT[:38], (2, 19))
    logits = jax.jit(lambda model, ids: model(ids))(model, ids)
    np.testing.assert_allclose(logits, [oracle(each) for each in ids], rtol=0, atol=TOLERANCE)


@SLOW
def test_a_table_of_51_billion_numbers_is_planned_on_disk_and_runs(folder):
    def plan(rows):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"ngrams": rows}))
        return plan_with(folder, options).to_json()

    (folder / "model.safetensors").unlink()
    options = awkward(quantization="int4", load_format="dummy", swap_space=0)
    small, large = plan(ROWS), plan(1_600_000_000)
    assert large["disk"] == small["disk"] | {"table_bytes": 1_600_000_000 * WIDTH * 2}
    assert large["host"]["total_bytes"] == small["host"]["total_bytes"] and large["host"]["staging_bytes"] > 0
    assert any("95.4 GiB of lookup tables stay in the checkpoint" in note for note in large["notes"])
    with loaded(folder, options) as llm:
        [result] = llm.generate(TEXT[:20], SamplingParams(max_tokens=3, ignore_eos=True, logprobs=0))
    assert np.isfinite(result.outputs[0].cumulative_logprob)


def test_parts_of_unlike_types_are_refused(folder):
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.self_attn.shard_2.weight"
    save_file(tensors | {name: tensors[name].astype(np.float32)}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"shard_2\.weight .* needs one type in all its parts"):
        plan_with(folder, awkward())


def test_a_draft_model_with_ngrams_is_refused(folder):
    with pytest.raises(UsageError, match="has a table of n-grams"):
        plan_with(folder, awkward(speculative_config={"model": str(folder)}))
