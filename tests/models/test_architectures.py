import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import jaxinfer
from jaxinfer import LLM, SamplingParams
from jaxinfer.formats import transforms
from jaxinfer.formats.transforms import quantized
from jaxinfer.models.architectures import ARCHITECTURES as SUPPORTED
from jaxinfer.models.checkpoints import describe_model, open_checkpoint
from jaxinfer.options import EngineOptions
from jaxinfer.planner.api import prepare
from jaxinfer.quant.decode import dequantize
from jaxinfer.quant.encoding import Encoding
from jaxinfer.quant.pack import pack_dense
from jaxinfer.runtime.stages import cut_into_stages
from tests.marks import slow_but
from tests.scoring import ARCHITECTURES, TOKENS, assert_matches_transformers, expected, running, score

ALIKE = {
    "idefics3": "llama",
    "smolvlm": "llama",
    "qwen4": "qwen4_text",
    "qwen4_exp_text": "qwen4_exp",
    "qwen4_moe": "qwen4_exp",
    "qwen4_moe_text": "qwen4_exp",
}
"""Model types with no fixture of their own, and the one that has their maths."""
NAMES = sorted(name for name, each in SUPPORTED.items() if name not in ALIKE and not each.is_encoder)
"""Encoders give no logits, and are tested in tests/engine/test_pooling.py."""
RESPELLED = {"gemma4_unified_text", "inkling2_loop_text", "inkling2_text", "mistral3"}
"""Their fixtures add names and config fields to another's maths, so they are run in one way only."""
CROSSED = [name for name in NAMES if name not in RESPELLED]
QUICK = (
    *("llama", "mistral", "qwen2", "qwen3_moe", "qwen3_5", "qwen3_next", "gemma3", "phi3", "nemotron_h", "lfm2_moe"),
    *("gemma4", "gpt_oss", "glm4_moe_lite", "qwen4_exp", "inkling2_loop_text"),
)
"""Between them they have every shared layer. The list grows with those, and not with the families."""


def with_config(folder, name, **changes):
    """The checkpoint with its config as transformers 4 spelled it."""
    shutil.copy(ARCHITECTURES / name / "model.safetensors", folder)
    config = json.loads((ARCHITECTURES / name / "config-v4.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize("name", slow_but(NAMES, *QUICK))
def test_architecture_matches_transformers_in_chunks(name):
    assert_matches_transformers(ARCHITECTURES / name, expected(name), step_tokens=25)


@pytest.mark.parametrize("name", NAMES)
def test_configs_of_transformers_4_and_5_give_the_same_model(name, tmp_path):
    def blueprints(model):
        description, plan = prepare(model, EngineOptions.parse(max_model_len=TOKENS))
        return [
            (stage.weights, stage.blueprint) for stage in cut_into_stages(plan.layout, description.build(TOKENS).parts)
        ]

    assert blueprints(with_config(tmp_path, name)) == blueprints(ARCHITECTURES / name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fixture"), ALIKE.items())
def test_a_model_type_with_anothers_maths_matches_on_its_checkpoint(name, fixture, tmp_path):
    assert_matches_transformers(with_config(tmp_path, fixture, model_type=name), expected(fixture))


@pytest.mark.parametrize("name", slow_but(CROSSED, "cohere", "mixtral"))
def test_architecture_matches_transformers_on_two_devices(name):
    assert_matches_transformers(ARCHITECTURES / name, expected(name), tensor_parallel_size=2)


@pytest.mark.parametrize("name", slow_but(CROSSED, "cohere"))
def test_architecture_matches_transformers_when_offloaded(name):
    assert_matches_transformers(ARCHITECTURES / name, expected(name), tier="host", decoded=2)


@pytest.mark.parametrize("name", slow_but(CROSSED, "gemma3_text"))
def test_engine_matches_transformers_while_pages_leave_the_window_and_when_they_are_reused(name):
    case, cut = expected(name), TOKENS - 2
    options = {"dtype": "float32", "max_model_len": TOKENS + 1, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    with LLM(ARCHITECTURES / name, enforce_eager=True, **options) as llm:
        (result,) = llm.generate({"prompt_token_ids": case["ids"]}, SamplingParams(max_tokens=1, prompt_logprobs=0))
        forced = SamplingParams(max_tokens=1, logprobs=0, temperature=0, logit_bias={case["ids"][cut]: 100})
        (again,) = llm.generate({"prompt_token_ids": case["ids"][:cut]}, forced)
    assert again.num_cached_tokens > 0
    assert again.outputs[0].logprobs[0][case["ids"][cut]].logprob == pytest.approx(case["logprobs"][cut - 1], abs=0.01)
    scored = [scores[token].logprob for scores, token in zip(result.prompt_logprobs[1:], case["ids"][1:], strict=True)]
    np.testing.assert_allclose(scored, case["logprobs"], rtol=0, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CROSSED if (ARCHITECTURES / name / "tensors.json").exists()])
def test_architecture_matches_transformers_on_pallas(name):
    assert_matches_transformers(ARCHITECTURES / name, expected(name), step_tokens=37, decoded=2, kernels="pallas")


VARIANTS = [f"{name}/{variant}" for name in NAMES for variant in expected(name)["variants"]]


@pytest.mark.parametrize(
    "label", slow_but(VARIANTS, "llama/llama3", "llama/yarn", "llama/tied-with-a-head-in-the-file")
)
def test_config_variant_matches_transformers(label, tmp_path):
    name, variant = label.split("/")
    case = expected(name)
    variant = case["variants"][variant]
    assert_matches_transformers(with_config(tmp_path, name, **variant["config"]), case | variant)


@pytest.mark.parametrize(("name", "as_if"), [("llama", "dynamic"), ("qwen2", "yarn")])
def test_a_context_beyond_the_models_own_scales_rope(name, as_if, tmp_path):
    case = expected(name)
    assert_matches_transformers(with_config(tmp_path, name, max_position_embeddings=24), case | case["variants"][as_if])


def rounded_but_dense(checkpoint, quantization):
    """The quantized weights' values, in float32."""

    def read_rows(tensor, start, stop):
        return pack_dense(np.asarray(dequantize(tensor.read_rows(start, stop)), np.float32))

    rounded = {
        name: replace(tensor, encoding=Encoding("dense", "float32"), read_rows=partial(read_rows, tensor))
        for name, tensor in quantized(checkpoint, quantization).tensors.items()
        if tensor.encoding != checkpoint.tensors[name].encoding
    }
    return replace(checkpoint, tensors={**checkpoint.tensors, **rounded})


@pytest.mark.slow
@pytest.mark.parametrize("name", CROSSED)
def test_int4_agrees_on_every_back_end(name, monkeypatch):
    def scores(kernels):
        with running(ARCHITECTURES / name, quantization="int4", kernels=kernels) as runner:
            return score(runner, expected(name)["ids"])

    reference = scores("reference")
    error = np.abs(reference - expected(name)["logprobs"]).mean()
    # Random gates and decays compound an error along the sequence, so only the last check says much of such a model.
    assert error > 0.01 and (error < 1 or any(pool.per_sequence for pool in describe(ARCHITECTURES / name).pools))
    others = ("native", "pallas") if jaxinfer.native.library.is_available() else ("pallas",)
    for kernels in others if name in (*QUICK, "inkling2") else ():
        np.testing.assert_allclose(scores(kernels), reference, rtol=0, atol=0.01)
    monkeypatch.setattr(transforms, "quantized", rounded_but_dense)
    np.testing.assert_allclose(scores("reference"), reference, rtol=0, atol=0.01)


def test_no_model_file_names_a_quantization_scheme_a_device_or_a_kernel():
    for file in Path(jaxinfer.models.architectures.__file__).parent.glob("*.py"):
        assert not re.search("gptq|awq|device|mesh|cuda|pallas|native|(?<!conv_)kernel", file.read_text(), re.I)


def describe(folder):
    return describe_model(open_checkpoint(str(folder), EngineOptions()), EngineOptions())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba'.*supports: bert, cohere, .*llama"),
        ({"model_type": None}, "no model_type"),
        ({"intermediate_size": 128}, r"mlp\.\w+_proj.* has the shape \[.*96.*\], and the config calls for \[.*128"),
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"holds the tensor model\.layers\.1\..* does not use"),
        ({"mlp_bias": False}, r"mlp\.\w+_proj\.bias, which this model does not use"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "rope_scaling.rope_type is 'mrope'.*yarn"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear'; it must be an object"),
        ({"hidden_act": "xielu"}, "hidden_act is 'xielu'.*silu"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0.*does not implement"),
        ({"num_key_value_heads": 3}, r"num_key_value_heads is 3.*\(4\)"),
        ({"hidden_size": "64"}, "hidden_size is '64'; it must be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"rms_norm_eps": -1}, "rms_norm_eps is -1"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(jaxinfer.CheckpointError, match=message):
        describe(with_config(tmp_path, "llama", **changes))


def test_an_untied_model_without_a_head_is_refused(tmp_path):
    with pytest.raises(jaxinfer.CheckpointError, match=r"lacks the tensor lm_head\.weight"):
        describe(with_config(tmp_path, "qwen2", tie_word_embeddings=False))


@pytest.mark.parametrize(
    ("name", "windows"), [("mistral", (20,)), ("qwen2", (None, 20)), ("qwen3", (None,)), ("gemma3", (None, 20))]
)
def test_layers_declare_their_windows(name, windows):
    assert tuple(pool.window for pool in describe(ARCHITECTURES / name).pools) == windows


def test_dual_chunk_attention_limits_the_context_to_where_it_changes_nothing(tmp_path):
    chunks = {"chunk_size": 100, "local_size": 10}
    assert (
        describe(with_config(tmp_path, "qwen2", dual_chunk_attention_config=chunks)).config.max_position_embeddings
        == 90
    )
