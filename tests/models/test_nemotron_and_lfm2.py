import json

import numpy as np
import pytest
import safetensors.numpy

from jaxinfer import CheckpointError, plan
from jaxinfer.formats.converted import write_converted
from tests.engine.test_mtp import head_scores
from tests.formats.gguf import fixtures
from tests.models.test_architectures import describe, with_config
from tests.scoring import ARCHITECTURES, assert_matches_transformers, expected

GGUF = fixtures.ARCHITECTURES
NEMOTRON = {"model_type": "nemotron_h", "vocab_size": 131072, "num_attention_heads": 32, "num_key_value_heads": 2}
NANO_3 = {
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "intermediate_size": 1856,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
# It has the published number of each kind of layer, in another order.
SUPER_3 = {
    "hidden_size": 4096,
    "layers_block_type": (["mamba", "moe"] * 4 + ["mamba", "attention", "moe"]) * 8,
    "intermediate_size": 2688,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
    "moe_latent_size": 1024,
    "num_nextn_predict_layers": 1,
}
NANO_2 = {
    "hidden_size": 4480,
    "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
    "intermediate_size": 15680,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "mamba_head_dim": 80,
    "time_step_limit": [0.0, float("inf")],
}
LFM2 = {"vocab_size": 65536, "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8}
LFM2_1B = {
    "model_type": "lfm2",
    "num_hidden_layers": 16,
    "block_ff_dim": 12288,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
}
LFM2_8B = {
    "model_type": "lfm2_moe",
    "num_hidden_layers": 24,
    "layer_types": ["full_attention" if layer in (2, 6, 10, 14, 18, 21) else "conv" for layer in range(24)],
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
}


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (NEMOTRON | NANO_2, 8_888_227_328),
        (NEMOTRON | NANO_3, 31_577_940_288),
        pytest.param(NEMOTRON | SUPER_3, 120_668_707_840, marks=pytest.mark.slow),
        (LFM2 | LFM2_1B, 1_170_340_608),
        (LFM2 | LFM2_8B, 8_339_930_560),
    ],
)
def test_published_sizes_give_as_many_weights_as_in_transformers(config, count, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert sum(np.prod(tensor.shape) for tensor in describe(tmp_path).checkpoint.tensors.values()) == count


@pytest.mark.slow
@pytest.mark.parametrize("devices", [3, 4])
def test_mambas_norm_spans_a_group_that_several_devices_share(devices):
    assert_matches_transformers(ARCHITECTURES / "nemotron_h", expected("nemotron_h"), tensor_parallel_size=devices)


@pytest.mark.parametrize(
    ("name", "layer", "fused"),
    [
        ("nemotron_h", "backbone.layers.3.mixer", {"up_proj": ["up_proj"], "down_proj": ["down_proj"]}),
        ("lfm2_moe", "model.layers.1.feed_forward", {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]}),
    ],
)
def test_fused_experts_and_an_mtp_head_leave_the_weights_the_same(name, layer, fused, tmp_path):
    file = with_config(tmp_path, name) / "model.safetensors"
    tensors = safetensors.numpy.load(file.read_bytes())
    count = len(tensors[f"{layer}.gate.weight"])
    for stack, parts in fused.items():
        experts = [
            [tensors.pop(f"{layer}.experts.{expert}.{part}.weight") for part in parts] for expert in range(count)
        ]
        tensors[f"{layer}.experts.{stack}"] = np.stack([np.concatenate(expert) for expert in experts])
    if name == "nemotron_h":
        tensors["mtp.layers.0.enorm.weight"] = np.ones(64, np.float16)
    safetensors.numpy.save_file(tensors, file)
    fixtures.assert_same_weights(describe(tmp_path).checkpoint, describe(ARCHITECTURES / name).checkpoint)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        *(ARCHITECTURES / name for name in ("nemotron_h", "lfm2", "lfm2_moe")),
        *(GGUF / f"{name}.gguf" for name in ("nemotron-h", "nemotron-h-moe-q8_0", "lfm2-moe-q8_0")),
    ],
    ids=lambda path: path.name,
)
def test_a_converted_copy_matches_transformers_on_two_devices(source, tmp_path):
    case = expected(source.name) if source.is_dir() else json.loads(source.with_suffix(".json").read_text())
    write_converted(describe(source).checkpoint, tmp_path / "out")
    assert_matches_transformers(tmp_path / "out", case, tensor_parallel_size=2, max_model_len=len(case["ids"]))


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_latent_experts_match_transformers_when_offloaded(tier):
    case = json.loads((GGUF / "nemotron-h-moe-q8_0.json").read_text())
    assert_matches_transformers(GGUF / "nemotron-h-moe-q8_0.gguf", case, tier=tier, decoded=2, max_model_len=64)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "M-*EX"}),
        ("nemotron_h", {"layers_block_type": ["mamba", ["moe"]]}),
        ("nemotron_h", {"block_configs": [{"block_type": "moe"}]}),
        ("nemotron_h", {"sliding_window": 8}),
        ("nemotron_h", {"attention_bias": True}),
        ("nemotron_h", {"mamba_hidden_act": "xielu"}),
        ("nemotron_h", {"n_groups": 4, "mamba_n_groups": None}),
        ("nemotron_h", {"n_group": 3}),
        ("nemotron_h", {"num_experts_per_tok": 5}),
        ("nemotron_h", {"n_shared_experts": 2}),
        ("nemotron_h", {"mlp_bias": True, "moe_latent_size": 32}),
        ("nemotron_h", {"time_step_limit": [1, "2"]}),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}),
        ("lfm2", {"block_use_swiglu": False}),
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}),
        ("lfm2_moe", {"n_shared_experts": 1}),
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(name, changes, tmp_path):
    with pytest.raises(CheckpointError, match=f"The config's {next(iter(changes))} is "):
        describe(with_config(tmp_path, name, **changes))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("lfm2", "lfm2.attention.causal", False),
        ("lfm2", "lfm2.attention.sliding_window", 8),
        ("lfm2-moe-q8_0", "lfm2moe.expert_gating_func", 1),
        ("nemotron-h", "nemotron_h.feed_forward_length", [0, 16, 32]),
        ("nemotron-h-moe-q8_0", "nemotron_h_moe.expert_used_count", [0, 0, 2, 1]),
    ],
)
def test_a_gguf_key_that_cannot_be_honoured_is_refused_by_name(name, key, value, tmp_path):
    with pytest.raises(CheckpointError, match=key):
        describe(fixtures.rewrite(GGUF / f"{name}.gguf", tmp_path / "model.gguf", {key: value}))


@pytest.mark.slow
@pytest.mark.parametrize("source", [ARCHITECTURES / "nemotron_h_mtp", GGUF / "nemotron-h-mtp.gguf"], ids=["st", "gguf"])
def test_nemotrons_mtp_head_matches_one_built_from_transformers_blocks(source):
    case = expected(source.name) if source.is_dir() else json.loads(source.with_suffix(".json").read_text())
    np.testing.assert_allclose(head_scores(source, case["ids"]), case["mtp_logprobs"], rtol=0, atol=0.01)


@pytest.mark.parametrize(
    "changes", [{"mtp_hybrid_override_pattern": "ME"}, {"mtp_layers_block_type": ["moe"]}], ids=str
)
def test_another_kind_of_mtp_head_is_refused_only_when_it_is_asked_for(changes, tmp_path):
    assert describe(with_config(tmp_path, "nemotron_h_mtp", **changes)).holds_mtp
    with pytest.raises(CheckpointError, match=f"{next(iter(changes))} is .*attention and then experts"):
        plan(tmp_path, speculative_config={"method": "mtp"})
