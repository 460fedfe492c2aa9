"""Guessing with a checkpoint's own head."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxinfer
from jaxinfer import SamplingParams, UsageError
from jaxinfer.cli.main import main
from jaxinfer.planner.api import plan_with
from jaxinfer.runtime.loading import load
from jaxinfer.runtime.step import Chunk, Readout, Step
from tests.marks import slow_but
from tests.models.plain import loaded
from tests.models.test_architectures import NAMES
from tests.scoring import ARCHITECTURES, expected, options_for, submit, with_least_memory

DENSE = ARCHITECTURES / "qwen3_5_text"
MTP = {"method": "mtp"}
WITH_A_HEAD = [name for name in NAMES if "mtp_logprobs" in expected(name)]
GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)


@pytest.fixture
def always_guessing(monkeypatch):
    """Whatever this machine's timings say."""
    monkeypatch.setattr("jaxinfer.engine.costs.CostCurve.at_least", lambda *_: 1.0)
    monkeypatch.setattr("jaxinfer.engine.speculation.draft_model.RunningDrafter.seconds_per_guess", lambda *_: 0.0)


def head_scores(model, ids):
    options = options_for(speculative_config=MTP, max_model_len=len(ids))
    runner, head = load(plan_with(model, options).layout, options)
    with closing(runner), closing(head):
        states = submit(runner, ids, 0, len(ids) - 2).final_states()[: len(ids) - 2]
        readouts = [Readout(row, top_logprobs=0, given_token=token) for row, token in enumerate(ids[2:])]
        pending = head.submit(Step([Chunk(ids[1:-1], 0, [range(5)], inputs=states)], readouts))
        return [result.logprob for result in pending.result()]


@pytest.mark.parametrize("name", slow_but(WITH_A_HEAD, "qwen3_5_text"))
def test_the_head_matches_one_built_from_transformers_layers(name):
    case = expected(name)
    np.testing.assert_allclose(head_scores(ARCHITECTURES / name, case["ids"]), case["mtp_logprobs"], rtol=0, atol=0.01)


def test_a_converted_checkpoint_keeps_its_head(tmp_path):
    case = expected(DENSE.name)
    assert main(["convert", str(DENSE), str(tmp_path / "out")]) == 0
    np.testing.assert_allclose(head_scores(tmp_path / "out", case["ids"]), case["mtp_logprobs"], rtol=0, atol=0.01)


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    """Its layers add little, so a token mostly decides the next, and its head reads that token from its embedding."""
    folder = shutil.copytree(DENSE, tmp_path_factory.mktemp("model") / "predictable")
    weights = {name: values.astype(np.float32) for name, values in load_file(folder / "model.safetensors").items()}
    for name, values in weights.items():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            values *= 0.01
    weights["mtp.fc.weight"] = np.eye(*weights["mtp.fc.weight"].shape, dtype=np.float32)
    weights["mtp.pre_fc_norm_embedding.weight"][:] = 0
    weights["mtp.norm.weight"] = weights["model.norm.weight"].copy()
    save_file(weights, folder / "model.safetensors")
    return folder


def replies(model, options):
    ids = expected(DENSE.name)["ids"]
    with loaded(model, options) as llm:
        results = llm.generate([ids[:20], ids[20:23], ids[:31]], GREEDY)
        return [result.outputs[0].token_ids for result in results], llm.stats()


SETTINGS = {
    "plain": {},
    "one-program": {"enforce_eager": False, "max_num_seqs": 1},
    "tp": {"tensor_parallel_size": 2},
    "pp": {"pipeline_parallel_size": 2},
    "host": {"tier": "host"},
    "disk": {"tier": "disk"},
    "pallas": {"kernels": "pallas"},
}


@pytest.mark.parametrize("setting", slow_but(list(SETTINGS), "plain"))
def test_good_guesses_save_steps_and_change_no_token(predictable, always_guessing, setting):
    alone, _ = replies(predictable, options_for())
    guessed, stats = replies(predictable, options_for(speculative_config=MTP, **SETTINGS[setting]))
    assert guessed == alone
    decodes = stats.generation_tokens_total - stats.accepted_draft_tokens_total
    assert stats.generation_tokens_total / decodes > 1.8


@pytest.mark.slow
@pytest.mark.parametrize("config", [MTP, {"method": "ngram", "prompt_lookup_min": 1}], ids=str)
def test_wrong_guesses_change_no_token_even_through_preemption_and_swap(always_guessing, config):
    options = with_least_memory(DENSE, options_for(speculative_config=config, swap_space=2**-10))
    guessed, stats = replies(DENSE, options)
    assert guessed == replies(DENSE, options_for())[0]
    assert stats.preemptions_total > 0
    assert stats.draft_tokens_total > stats.accepted_draft_tokens_total


def test_the_head_is_loaded_only_when_asked_for_and_shares_the_models_vocabulary_matrices():
    without, with_head = (jaxinfer.plan(DENSE, **options) for options in ({}, {"speculative_config": MTP}))
    assert any("""--speculative-config '{"method": "mtp"}'""" in note for note in without.notes)
    assert not any(name.startswith("mtp.") for name in without.description.checkpoint.tensors)
    added_bytes = with_head.usage.devices[0].weights_bytes - without.usage.devices[0].weights_bytes
    assert added_bytes == sum(part.weight_bytes for part in with_head.layout.draft.parts[1:-1])


@pytest.mark.parametrize("method", ["mtp", "qwen3_next_mtp"])
def test_a_checkpoint_with_no_head_is_refused_with_the_methods_that_work(method, tmp_path):
    headless = shutil.copytree(DENSE, tmp_path / "headless")
    weights = load_file(DENSE / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "mtp" not in name}, headless / "model.safetensors")
    for model in (headless, ARCHITECTURES / "llama"):
        with pytest.raises(UsageError, match=r"has no MTP head.*ngram.*DRAFT"):
            jaxinfer.plan(model, speculative_config=json.dumps({"method": method}))
