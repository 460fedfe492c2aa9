"""The keys and tensors that llama.cpp's converter writes for a few layers of some models, at their real widths."""

from typing import Any, NamedTuple

Shapes = dict[str, tuple[int, ...]]
Config = dict[str, Any]


class Layers(NamedTuple):
    architecture: str
    keys: dict[str, Any]
    """Without the architecture's prefix."""
    layers: list[Shapes]
    others: Shapes
    """Beside the embedding, the last norm and the head."""


def gemma4(config: Config, count: int) -> Layers:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    is_local = [kind == "sliding_attention" for kind in config["layer_types"][:count]]
    kv_heads = [config["num_key_value_heads" if local else "num_global_key_value_heads"] for local in is_local]
    norms = "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"
    norms += "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"

    def layer(local: bool, kv_heads: int) -> Shapes:
        size = config["head_dim" if local else "global_head_dim"]
        return {
            **{f"{name}.weight": (hidden,) for name in norms},
            **{f"attn_{name}_norm.weight": (size,) for name in "qk"},
            **{f"attn_{name}.weight": (kv_heads * size, hidden) for name in ("kv" if local else "k")},
            "attn_q.weight": (heads * size, hidden),
            "attn_output.weight": (hidden, heads * size),
            **_mlp(hidden, config["intermediate_size"]),
            **_experts(hidden, config["moe_intermediate_size"], config["num_experts"]),
            "ffn_gate_inp.scale": (hidden,),
            "ffn_down_exps.scale": (config["num_experts"],),
            "layer_output_scale.weight": (1,),
        }

    sizes = "attention.key_length", "attention.value_length", "rope.dimension_count"
    keys = {
        **dict.fromkeys(sizes, config["global_head_dim"]),
        **{f"{name}_swa": config["head_dim"] for name in sizes},
        **_expert_keys(config["moe_intermediate_size"], config["num_experts"], config["top_k_experts"]),
        "attention.head_count_kv": kv_heads,
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": is_local,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base": config["rope_parameters"]["full_attention"]["rope_theta"],
        "rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
    }
    rope = {"rope_freqs.weight": (config["global_head_dim"] // 2,)}
    return Layers("gemma4", keys, list(map(layer, is_local, kv_heads)), rope)


def gpt_oss(config: Config, count: int) -> Layers:
    hidden, size, experts = config["hidden_size"], config["head_dim"], config["num_local_experts"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    matrices = {
        "attn_q.weight": (queries, hidden),
        "attn_k.weight": (keys, hidden),
        "attn_v.weight": (keys, hidden),
        "attn_output.weight": (hidden, queries),
        **_experts(hidden, config["intermediate_size"], experts),
    }
    layer = {
        **matrices,
        **{name.replace(".weight", ".bias"): shape[:-1] for name, shape in matrices.items()},
        **dict.fromkeys(("attn_norm.weight", "post_attention_norm.weight"), (hidden,)),
        "attn_sinks.weight": (config["num_attention_heads"],),
    }
    metadata = {
        **dict.fromkeys(("attention.key_length", "attention.value_length"), size),
        **_expert_keys(config["intermediate_size"], experts, config["num_experts_per_tok"]),
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.sliding_window": config["sliding_window"],
        "rope.freq_base": float(config["rope_theta"]),
    }
    return Layers("gpt-oss", metadata, [layer] * count, {})


def glm4_moe_lite(config: Config, count: int) -> Layers:
    hidden, heads, inner = config["hidden_size"], config["num_attention_heads"], config["moe_intermediate_size"]
    queries, latent, values = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
    plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    experts, dense_layers = config["n_routed_experts"], config["first_k_dense_replace"]
    attention = {
        **dict.fromkeys(("attn_norm.weight", "ffn_norm.weight"), (hidden,)),
        "attn_q_a.weight": (queries, hidden),
        "attn_q_a_norm.weight": (queries,),
        "attn_q_b.weight": (heads * (plain + rotated), queries),
        "attn_kv_a_mqa.weight": (latent + rotated, hidden),
        "attn_kv_a_norm.weight": (latent,),
        "attn_k_b.weight": (heads, latent, plain),
        "attn_v_b.weight": (heads, values, latent),
        "attn_output.weight": (hidden, heads * values),
    }
    dense = _mlp(hidden, config["intermediate_size"])
    sparse = _experts(hidden, inner, experts) | _mlp(hidden, inner, "_shexp") | {"exp_probs_b.bias": (experts,)}
    keys = {
        **_expert_keys(inner, experts, config["num_experts_per_tok"]),
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": queries,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotated,
        "attention.value_length": latent,
        "attention.key_length_mla": plain + rotated,
        "attention.value_length_mla": values,
        "leading_dense_block_count": dense_layers,
        "expert_shared_count": config["n_shared_experts"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_gating_func": 2,  # The sigmoid.
        "rope.dimension_count": rotated,
        "rope.freq_base": float(config["rope_theta"]),
    }
    layers = [attention | (dense if index < dense_layers else sparse) for index in range(count)]
    return Layers("deepseek2", keys, layers, {})


def _mlp(hidden: int, inner: int, ending: str = "") -> Shapes:
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {f"ffn_{name}{ending}.weight": shape for name, shape in shapes.items()}


def _experts(hidden: int, inner: int, count: int) -> Shapes:
    stacks = {name: (count, *shape) for name, shape in _mlp(hidden, inner, "_exps").items()}
    return stacks | {"ffn_gate_inp.weight": (count, hidden)}


def _expert_keys(inner: int, count: int, chosen: int) -> dict[str, int]:
    return {"expert_feed_forward_length": inner, "expert_count": count, "expert_used_count": chosen}
