"""What Qwen3.8-Flash-Next's GGUF has beyond Qwen3.5's. The n-gram heads are about as large as the published ones."""

_HEADS, _HEAD_ROWS = 16, 20_000_096


def add_keys(writer, config):
    values = {
        "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "attention.compress_ratios": [config["indexer_compress_ratio"]],
        "ple.layers": [number - 1 for number in config["ple_layer_ids"]],
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": config["eos_token_id"],
        "ple.layer_multipliers": [3, 5, 7],
        "ple.head_vocab_sizes": [_HEAD_ROWS] * _HEADS,
        "ple.head_offsets": [head * _HEAD_ROWS for head in range(_HEADS)],
    }
    for key, value in values.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"qwen4exp.{key}", value)


def _mixer(config, scope):
    wide, narrow = config["hc_count"] * config["hidden_size"], config["hc_lowrank"]
    return {f"{scope}_norm": (wide,), f"{scope}_down": (narrow, wide), f"{scope}_up": (wide, narrow)}


def outer_shapes(config):
    table = _HEADS * _HEAD_ROWS, config["ple_embed_dim"] // _HEADS
    return _mixer(config, "output_hc") | {"per_layer_token_embd": table}


def layer_shapes(config, layer, qwen3_5):
    hidden, shared, index = (config[f] for f in ("hidden_size", "shared_expert_intermediate_size", "indexer_head_dim"))
    wide, replaced = config["hc_count"] * hidden, ("attn_norm", "ffn_norm", "post_attention_norm", "shared_head_norm")
    shapes = {name: shape for name, shape in qwen3_5.items() if not name.endswith(replaced)}
    for scope in ("hc_attn", "hc_ffn"):
        shapes |= _mixer(config, scope) | {f"{scope}_inject": (config["hc_count"], wide)}
    shapes |= dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), (shared, hidden))
    shapes |= {"ffn_down_shexp": (hidden, shared), "ffn_gate_inp_shexp": (hidden,)}
    if "attn_q" in shapes:
        shapes |= {"indexer.q_proj": (config["indexer_n_heads"] * index, hidden), "indexer.k_proj": (index, hidden)}
        shapes |= {f"indexer.{name}_norm": (index,) for name in "qk"}
    if layer + 1 in config["ple_layer_ids"]:
        shapes |= {"ple_key": (wide, hidden), "ple_value": (hidden, hidden)}
        shapes |= {f"ple_norm_{name}": (wide,) for name in ("key", "query", "conv")}
        shapes["ple_conv1d"] = wide, config["ple_conv_kernel_size"]
    if "nextn.hnorm" in shapes:
        shapes |= _mixer(config, "nextn.hc_head") | {"nextn.hnorm": (wide,)}
    return shapes
