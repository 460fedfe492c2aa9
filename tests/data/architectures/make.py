"""Writes the tiny checkpoints beside this file, and what float32 transformers makes of them.

Their weights are stored; newer families draw theirs from a seed, through `oracle.py`.
Run it as a module, with torch 2.13 and transformers 5.27. Arguments name the cases to write; with none, all are.

Each case's config is given as transformers 4 spelled it, and kept as `config-v4.json`; `config.json` is how
transformers 5 saves the same model. `variants` are other configs for the same weights. In `expected.json`,
`logprobs[i]` scores `ids[i + 1]`, and `mtp_logprobs[i]` scores `ids[i + 2]`.
"""

import copy
import json
import shutil
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.data.architectures import qwen_mtp

HERE = Path(__file__).parent
TOKENS = 72
WINDOW = 20
SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rope_theta": 500.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
}
GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "num_hidden_layers": 3,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 24,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
QWEN_HYBRID = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
QWEN3_5 = QWEN_HYBRID | {
    "mtp_num_hidden_layers": 1,
    "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
# Three key heads leave one of two devices with a head of padding.
QWEN_SMALLER = {"num_hidden_layers": 2, "linear_num_key_heads": 3, "linear_conv_kernel_dim": 3}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
QWEN_VISION = {"depth": 1, "num_heads": 1, "patch_size": 2, "num_position_embeddings": 4} | dict.fromkeys(
    ("hidden_size", "intermediate_size", "out_hidden_size"), 8
)
CASES = {
    "llama": {"model_type": "llama", "head_dim": 32, "attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "qwen2": {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "use_sliding_window": False, "sliding_window": WINDOW},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": SIZES | QWEN3_5 | {"model_type": "qwen3_5_text"},
        "vision_config": QWEN_VISION,
    },
    "qwen3_5_text": QWEN3_5 | QWEN_SMALLER | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": SIZES | QWEN3_5 | QWEN_SMALLER | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
        "vision_config": QWEN_VISION,
    },
    "qwen3_5_moe_text": QWEN3_5 | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 2},
    "qwen3_next": QWEN_HYBRID | QWEN_EXPERTS | {"model_type": "qwen3_next", "mlp_only_layers": [1]},
    "cohere": {"model_type": "cohere", "use_qk_norm": True, "logit_scale": 0.7},
    "gemma3_text": GEMMA,
    "gemma3": {
        "model_type": "gemma3",
        "text_config": SIZES | GEMMA | {"num_hidden_layers": 2, "head_dim": 16},
        "vision_config": {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 4,
            "patch_size": 2,
        },
        "mm_tokens_per_image": 4,
    },
    "phi3": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 32,
        "rope_scaling": LONGROPE,
        "sliding_window": WINDOW,
    },
    # Four devices share each of the two groups unevenly.
    "nemotron_h": {
        "model_type": "nemotron_h",
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*EM",
        "head_dim": 16,
        "intermediate_size": 32,
        "mamba_num_heads": 6,
        "mamba_head_dim": 8,
        "mamba_n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "use_bias": True,
        "mlp_bias": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 24,
    },
    "lfm2": {
        "model_type": "lfm2",
        "hidden_size": 96,
        "num_attention_heads": 6,
        "full_attn_idxs": [1],
        "block_ff_dim": 40,
        "block_ffn_dim_multiplier": 1.1,
        "block_multiple_of": 16,
        "conv_bias": True,
        "conv_L_cache": 4,
    },
    "lfm2_moe": {
        "model_type": "lfm2_moe",
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "intermediate_size": 32,
        "num_dense_layers": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "tie_embedding": False,
    },
}
ORIGINAL = {"original_max_position_embeddings": 32}
VARIANTS = {
    "llama": {
        "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
        "llama3": {
            "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | ORIGINAL
        },
        "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL},
        "yarn-tuned": {
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "beta_slow": 0.5, "truncate": False}
            | {"mscale": 2.0, "mscale_all_dim": 0.5}
            | ORIGINAL
        },
        "dynamic": {"max_position_embeddings": 24, "rope_scaling": {"type": "dynamic", "factor": 3.0}},
        "gelu": {"hidden_act": "gelu"},
        "tied-with-a-head-in-the-file": {"tie_word_embeddings": True},
    },
    "qwen2": {"yarn": {"max_position_embeddings": 24, "rope_scaling": {"type": "yarn", "factor": 3.0}}},
    "qwen3_moe": {"not-renormalised": {"norm_topk_prob": False}},
    "qwen3_5_text": {
        "yarn": {"rope_scaling": QWEN3_5["rope_scaling"] | {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}
    },
    "qwen3_next": {"not-renormalised": {"norm_topk_prob": False}},
    "gemma3_text": {"soft-capped": {"final_logit_softcapping": 3.0}},
    "phi3": {"short": {"original_max_position_embeddings": 96}},
    "nemotron_h": {
        "limited-steps": {"time_step_limit": [0.1, 0.3]},
        "ungrouped": {"n_group": 1, "topk_group": 1, "norm_topk_prob": False},
    },
    "lfm2_moe": {"scaled": {"routed_scaling_factor": 1.5, "norm_topk_prob": False}},
}


def to_config(fields):
    return transformers.AutoConfig.for_model(**copy.deepcopy(fields))


def auto_class(fields):
    """For Qwen's wrappers, the class of causal models would build the text half alone."""
    is_wrapper = "vision_config" in fields
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


def save_qwen_hybrid(model, folder, ids):
    """With an MTP head. A wrapper's experts stay fused, as they are published."""
    head, is_wrapper = qwen_mtp.QwenMtp(model.get_decoder()), hasattr(model.config, "vision_config")
    qwen_mtp.randomise(model)
    qwen_mtp.randomise(head)
    logprobs, file = head.logprobs(model, ids), folder / "model.safetensors"
    model.half().save_pretrained(folder)
    tensors = model.state_dict() if is_wrapper else safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(tensors | head.tensors(fused_experts=is_wrapper), file, {"format": "pt"})
    return {"mtp_logprobs": logprobs}


def randomise(model):
    """Norms and biases too, so that leaving one out shows."""
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter)
        if "norm" in name or parameter.ndim == 1:
            parameter.data = ("norm" in name and "gemma" not in model.config.model_type) + 0.3 * noise
        else:
            gain = 2 if any(part in name for part in ("embed", "lm_head", "q_proj", ".gate.")) else 1
            parameter.data = noise * gain / parameter.shape[-1] ** 0.5
        if name.endswith(("mixer.A_log", "mixer.dt_bias")):  # Some of Mamba's heads then remember the whole text.
            parameter.data = noise - 1.5
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(std=0.2)


@torch.no_grad()
def score(folder, fields, ids):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
    model, loading = auto_class(fields).from_pretrained(
        folder, config=to_config(fields), output_loading_info=True, **options
    )
    assert not loading["missing_keys"], "These would keep their initial values."
    output = model(torch.tensor([ids]), output_hidden_states=True)
    table = output.logits[0].log_softmax(-1)
    return {
        "logprobs": [round(table[index, token].item(), 5) for index, token in enumerate(ids[1:])],
        "hidden_states": [[round(value, 5) for value in state[0, -1, :4].tolist()] for state in output.hidden_states],
    }


def write(name):
    case = CASES[name]
    torch.manual_seed(1)
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    fields = case if "text_config" in case else SIZES | case
    model = auto_class(fields).from_config(to_config(fields))
    randomise(model)
    model.half().save_pretrained(folder)
    ids = torch.randint(3, SIZES["vocab_size"], (TOKENS,)).tolist()
    mtp = save_qwen_hybrid(model.float(), folder, ids) if name.startswith(("qwen3_5", "qwen3_next")) else {}
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config-v4.json").write_text(json.dumps(fields | {"torch_dtype": "float16"}) + "\n")

    variants = {
        variant: {"config": changes, "logprobs": score(folder, fields | changes, ids)["logprobs"]}
        for variant, changes in VARIANTS.get(name, {}).items()
    }
    expected = {"ids": ids, **score(folder, fields, ids), **mtp, "variants": variants}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for case_name in sys.argv[1:] or CASES:
        write(case_name)
