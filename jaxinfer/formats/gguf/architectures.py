"""What llama.cpp's converter does differently for each architecture, so that it can be undone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import FileTensor

Config = dict[str, Any]
Tensors = Mapping[str, FileTensor]

MAX_EXPERTS = 1 << 12
_GEMMA3_27B_LAYERS = 62


@dataclass(frozen=True)
class Architecture:
    own_config: Callable[[Metadata, Tensors, Config], Config]
    """From the keys under the architecture's name, the tensors, and the config that all architectures share."""
    layer_names: Mapping[str, str] = field(default_factory=dict)
    """Where they differ from `names.LAYER_NAMES`."""
    pairs_rotary_rows: bool = False
    added_to_norms: float = 0.0


def _llama(keys: Metadata, tensors: Tensors, shared: Config) -> Config:
    """Mistral is the same model to the converter, which drops its window. Mixtral differs by its experts."""
    if keys.integer("expert_count", 0):
        return {"model_type": "mixtral", **_experts(keys, "num_local_experts")}
    return {"model_type": "llama", "mlp_bias": "blk.0.ffn_up.bias" in tensors, **_attention_bias(tensors)}


def _qwen2(keys: Metadata, tensors: Tensors, shared: Config) -> Config:
    return {"model_type": "qwen2", "use_sliding_window": False}


def _qwen3(keys: Metadata, tensors: Tensors, shared: Config) -> Config:
    return {"model_type": "qwen3", "use_sliding_window": False, **_attention_bias(tensors)}


def _qwen3_moe(keys: Metadata, tensors: Tensors, shared: Config) -> Config:
    experts = _experts(keys, "num_experts")
    even_share = shared["intermediate_size"] // experts["num_experts_per_tok"]
    layers = range(shared["num_hidden_layers"])
    return _qwen3(keys, tensors, shared) | {
        "model_type": "qwen3_moe",
        **experts,
        "moe_intermediate_size": keys.integer("expert_feed_forward_length", even_share, least=1),
        "norm_topk_prob": keys.switch("expert_weights_norm", True),
        "mlp_only_layers": [layer for layer in layers if f"blk.{layer}.ffn_gate_inp.weight" not in tensors],
    }


def _command_r(keys: Metadata, tensors: Tensors, shared: Config) -> Config:
    return {
        "model_type": "cohere",
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon"),
        "logit_scale": keys.number("logit_scale", 0.0) or 1.0,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        **_attention_bias(tensors),
    }


def _gemma3(keys: Metadata, tensors: Tensors, shared: Config) -> Config:
    layers, window = shared["num_hidden_layers"], keys.integer("attention.sliding_window", 0)
    if keys.is_list("attention.sliding_window_pattern"):
        windowed = keys.numbers("attention.sliding_window_pattern").tolist()
    else:
        period = keys.integer("attention.sliding_window_pattern", 6, least=1)
        windowed = [(layer + 1) % period != 0 for layer in range(layers)]
    # The file does not hold the attention scale. Only the 27B model's is not its head size.
    width_per_head = shared["hidden_size"] // shared["num_attention_heads"]
    return {
        "model_type": "gemma3_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": width_per_head if layers == _GEMMA3_27B_LAYERS else shared["head_dim"],
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in windowed],
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
    }


def _phi3(keys: Metadata, tensors: Tensors, shared: Config) -> Config:
    trained_length = keys.integer("rope.scaling.original_context_length", shared["max_position_embeddings"], least=1)
    return {
        "model_type": "phi3",
        "sliding_window": keys.integer("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": trained_length,
    }


def _attention_bias(tensors: Tensors) -> Config:
    return {"attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors}


def _experts(keys: Metadata, count_field: str) -> Config:
    count = keys.integer("expert_count", least=1, most=MAX_EXPERTS)
    return {count_field: count, "num_experts_per_tok": keys.integer("expert_used_count", least=1, most=count)}


ARCHITECTURES = {
    "llama": Architecture(_llama, pairs_rotary_rows=True),
    "qwen2": Architecture(_qwen2),
    "qwen3": Architecture(_qwen3),
    "qwen3moe": Architecture(_qwen3_moe),
    "command-r": Architecture(_command_r),
    "gemma3": Architecture(
        _gemma3,
        layer_names={
            "post_attention_norm": "post_attention_layernorm",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        added_to_norms=1.0,
    ),
    "phi3": Architecture(_phi3, layer_names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
}
"""By `general.architecture`."""
