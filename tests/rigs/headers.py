"""Writes the headers of full-size GGUF files with the gguf package, as a download cut off after them would be."""

import json
from math import prod

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.planner.shapes import CHECKPOINTS

ARCHITECTURES = {"llama": "llama", "mixtral": "llama", "cohere": "command-r", "qwen3_moe": "qwen3moe"}


def q5_1(name, depth):
    return Type.Q6_K if name == "output" else Type.Q5_1


def q4_k_m(name, depth):
    """Like llama.cpp's mix, half of the value and down projections get six bits."""
    is_sensitive = name.startswith(("attn_v", "ffn_down")) and not 0.25 <= depth < 0.75
    return Type.Q6_K if name == "output" or is_sensitive else Type.Q4_K


def iq3_xs(name, depth):
    wider = {"output": Type.Q6_K, "attn_k": Type.Q8_0, "attn_v": Type.Q8_0, "attn_output": Type.Q5_K}
    is_narrow = name == "attn_q" or (name.startswith(("ffn_gate", "ffn_up")) and 0.125 <= depth < 0.875)
    return wider.get(name, Type.IQ3_XXS if is_narrow else Type.IQ3_S)


def write_header(folder, model, type_of, parts=1):
    """Returns the first part, and the bytes that the whole files would have."""
    config = json.loads((CHECKPOINTS / model / "config.json").read_text())
    tensors = list(_tensors(config, type_of))
    folder.mkdir(parents=True, exist_ok=True)
    each = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(folder / f"{model}.gguf", ARCHITECTURES[config["model_type"]], split_max_tensors=each)
    _add_keys(writer, config)
    total_bytes = 0
    for name, shape, kind in tensors:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        total_bytes += (size := prod(shape) // block_weights * block_bytes)
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return min(folder.glob("*.gguf")), total_bytes


def _experts(config):
    return config.get("num_local_experts") or config.get("num_experts")


def _head_dim(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def _add_keys(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config.get("model_max_length", config["max_position_embeddings"]))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(_head_dim(config))
    writer.add_rope_freq_base(config["rope_theta"])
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


def _tensors(config, type_of):
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    table = config["vocab_size"], hidden
    yield "token_embd", table, type_of("output" if config["tie_word_embeddings"] else "token_embd", 0)
    yield "output_norm", (hidden,), Type.F32
    if not config["tie_word_embeddings"]:
        yield "output", table, type_of("output", 1)
    for layer in range(layers):
        for name, shape in _layer_shapes(config).items():
            is_plain = name.endswith(("norm", "gate_inp"))
            yield f"blk.{layer}.{name}", shape, Type.F32 if is_plain else type_of(name, layer / layers)


def _layer_shapes(config):
    hidden, head_dim = config["hidden_size"], _head_dim(config)
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    shapes = {
        "attn_norm": (hidden,),
        "attn_q": (heads * head_dim, hidden),
        "attn_k": (kv_heads * head_dim, hidden),
        "attn_v": (kv_heads * head_dim, hidden),
        "attn_output": (hidden, heads * head_dim),
    }
    if config["model_type"] == "cohere":
        shapes |= {"attn_q_norm": (heads, head_dim), "attn_k_norm": (kv_heads, head_dim)}
    else:
        shapes["ffn_norm"] = (hidden,)
    if config["model_type"] == "qwen3_moe":
        shapes |= {"attn_q_norm": (head_dim,), "attn_k_norm": (head_dim,)}
    mlp = {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    if experts := _experts(config):
        mlp = {"ffn_gate_inp": (experts, hidden)} | {f"{name}_exps": (experts, *shape) for name, shape in mlp.items()}
    return shapes | mlp
