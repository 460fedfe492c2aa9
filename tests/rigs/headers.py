"""Writes the headers of full-size GGUF files with the gguf package, as a download cut off after them would be."""

import json
from math import prod

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from jaxinfer.formats.configs import normalize_configs
from tests.planner.shapes import CHECKPOINTS
from tests.rigs import qwen4_header

ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "cohere": "command-r",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen4_exp": "qwen4exp",
}


def q5_1(name, depth):
    return Type.Q6_K if name == "output" else Type.Q5_1


def q4_k_m(name, depth):
    """Like llama.cpp's mix, half of the value and down projections get six bits."""
    is_sensitive = name.startswith(("attn_v", "attn_qkv", "ffn_down")) and not 0.25 <= depth < 0.75
    return Type.Q6_K if name == "output" or is_sensitive else Type.Q4_K


def iq3_xs(name, depth):
    wider = {"output": Type.Q6_K, "attn_k": Type.Q8_0, "attn_v": Type.Q8_0, "attn_output": Type.Q5_K}
    is_narrow = name == "attn_q" or (name.startswith(("ffn_gate", "ffn_up")) and 0.125 <= depth < 0.875)
    return wider.get(name, Type.IQ3_XXS if is_narrow else Type.IQ3_S)


def iq3_xxs_experts(name, depth):
    """Rows of 160, 320 or 640 are too short for the types with blocks of 256."""
    if name in ("ffn_gate_exps", "ffn_up_exps"):
        return Type.IQ3_XXS
    if name in ("ffn_down_exps", "per_layer_token_embd"):
        return Type.IQ4_NL
    return Type.Q8_0 if "hc_" in name or name == "ffn_down_shexp" else Type.Q6_K


def write_header(folder, model, type_of, parts=1):
    """Returns the first part, and the bytes that the whole files would have."""
    config, _ = normalize_configs(model, json.loads((CHECKPOINTS / model / "config.json").read_text()), {})
    tensors = list(tensor_shapes(config, type_of))
    folder.mkdir(parents=True, exist_ok=True)
    each = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(folder / f"{model}.gguf", ARCHITECTURES[config["model_type"]], split_max_tensors=each)
    add_keys(writer, config)
    total_bytes = 0
    for name, shape, kind in tensors:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        total_bytes += (size := prod(shape) // block_weights * block_bytes)
        ending = {"ssm_a": "", "ssm_dt": ".bias"}.get(name.rpartition(".")[2], ".weight")
        writer.add_tensor_info(name + ending, shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return min(folder.glob("*.gguf")), total_bytes


def _experts(config):
    return config.get("num_local_experts") or config.get("num_experts")


def _head_dim(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def _blocks(config):
    return config["num_hidden_layers"] + config.get("mtp_num_hidden_layers", 0)


def add_keys(writer, config):
    writer.add_block_count(_blocks(config))
    writer.add_context_length(config.get("model_max_length", config["max_position_embeddings"]))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config.get("intermediate_size") or config["moe_intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(_head_dim(config))
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if config["model_type"] == "qwen4_exp":
        qwen4_header.add_keys(writer, config)
    if "linear_num_key_heads" in config:
        writer.add_rope_dimension_count(int(_head_dim(config) * config["partial_rotary_factor"]))
        writer.add_nextn_predict_layers(config["mtp_num_hidden_layers"])
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    if config["model_type"] == "cohere":
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_logit_scale(config["logit_scale"])
    else:
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if _experts(config):
        writer.add_expert_count(_experts(config))
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if "moe_intermediate_size" in config:
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def tensor_shapes(config, type_of):
    hidden, layers = config["hidden_size"], _blocks(config)
    table = config["vocab_size"], hidden
    yield "token_embd", table, type_of("output" if config["tie_word_embeddings"] else "token_embd", 0)
    ends = qwen4_header.outer_shapes(config) if config["model_type"] == "qwen4_exp" else {"output_norm": (hidden,)}
    for name, shape in ends.items():
        yield name, shape, Type.F32 if len(shape) == 1 else type_of(name, 0)
    if not config["tie_word_embeddings"]:
        yield "output", table, type_of("output", 1)
    for layer in range(layers):
        for name, shape in _layer_shapes(config, layer).items():
            is_plain = len(shape) == 1 or name.endswith(("norm", "gate_inp", "conv1d"))
            yield f"blk.{layer}.{name}", shape, Type.F32 if is_plain else type_of(name, layer / layers)


def _qwen3_5_shapes(config, layer, attention):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    norms = dict.fromkeys(("attn_norm", "post_attention_norm"), (hidden,))
    if layer >= config["num_hidden_layers"]:
        norms |= {f"nextn.{name}norm": (hidden,) for name in ("e", "h", "shared_head_")}
        attention = attention | {"nextn.eh_proj": (hidden, 2 * hidden)}
    elif config["layer_types"][layer] == "linear_attention":
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        return norms | {
            "attn_qkv_gate": (channels + values, hidden),
            "ssm_beta_alpha": (2 * heads, hidden),
            "ssm_conv1d": (channels, config["linear_conv_kernel_dim"]),
            "ssm_a": (heads,),
            "ssm_dt": (heads,),
            "ssm_norm": (config["linear_value_head_dim"],),
            "ssm_out": (hidden, values),
        }
    return norms | attention | {"attn_q": (2 * attention["attn_q"][0], hidden)}


def _layer_shapes(config, layer):
    hidden, head_dim = config["hidden_size"], _head_dim(config)
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    shapes = {
        "attn_norm": (hidden,),
        "attn_q": (heads * head_dim, hidden),
        "attn_k": (kv_heads * head_dim, hidden),
        "attn_v": (kv_heads * head_dim, hidden),
        "attn_output": (hidden, heads * head_dim),
    }
    if config["model_type"] == "cohere":
        shapes |= {"attn_q_norm": (heads, head_dim), "attn_k_norm": (kv_heads, head_dim)}
    elif config["model_type"] != "qwen3_5":
        shapes["ffn_norm"] = (hidden,)
    if config["model_type"].startswith("qwen"):
        shapes |= {"attn_q_norm": (head_dim,), "attn_k_norm": (head_dim,)}
    if "linear_num_key_heads" in config:
        shapes = _qwen3_5_shapes(config, layer, shapes)
    if config["model_type"] == "qwen4_exp":
        shapes = qwen4_header.layer_shapes(config, layer, shapes)
    mlp = {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    if experts := _experts(config):
        mlp = {"ffn_gate_inp": (experts, hidden)} | {f"{name}_exps": (experts, *shape) for name, shape in mlp.items()}
    return shapes | mlp
