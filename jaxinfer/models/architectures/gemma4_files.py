"""How Gemma 4 is spelled in safetensors and in GGUF."""

import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.gguf.config import ROPE_DIVISORS, Config, expert_config, model_config, rope_config
from jaxinfer.formats.gguf.dialect import GgufDialect, Restored, split_gate_up, split_qkv
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import FileTensor, Tensors
from jaxinfer.formats.safetensors.names import IGNORED, SafetensorsNames
from jaxinfer.models.architectures import gemma3
from jaxinfer.models.config import ConfigFields

TABLE = "model.embed_tokens_per_layer.weight"

_FILE_TABLE = "per_layer_token_embd.weight"
_OF_KEYS_OR_VALUES = re.compile(r"(?:model\.layers|blk)\.(\d{1,9})\.(?:self_attn\.|attn_)[kv][_.]")
_FUSED_QKV = re.compile(r"blk\.(\d{1,9})\.attn_qkv\.")
_STILL_DIVISOR = 1e20
"""The converter stops a rotary pair from turning with a divisor above this."""


def _is_spare(name: str, config: Mapping[str, Any]) -> bool:
    """Published files hold keys' and values' weights even for the layers that read another's cache."""
    fields, match = ConfigFields(config), _OF_KEYS_OR_VALUES.match(name)
    readers = fields.count("num_kv_shared_layers", 0, least=0) if match else 0
    return bool(match and readers and int(match[1]) >= fields.count("num_hidden_layers", 30) - readers)


def _without_spares(name: str, tensor: StoredTensor, config: Mapping[str, Any]) -> Mapping[str, StoredTensor]:
    return {} if _is_spare(name, config) else {name: tensor}


SAFETENSORS = SafetensorsNames(ignored=(*IGNORED, r"^model\.embed_audio\."), restore=_without_spares)


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    if not keys.switch("attention.causal", True):
        raise keys.error("attention.causal", "is false: this is an encoder, and cannot generate text")
    config = model_config(keys, tensors)
    layers = config["num_hidden_layers"]

    def by_layer(key: str) -> list[int]:
        values = keys.numbers(key).tolist() if keys.is_list(key) else [keys.integer(key)] * layers
        if len(values) != layers:
            raise keys.error(key, f"has {len(values)} entries for {layers} layers")
        return values

    is_local, kv_heads = keys.numbers("attention.sliding_window_pattern").tolist(), by_layer("attention.head_count_kv")
    if len(is_local) != layers:
        raise keys.error("attention.sliding_window_pattern", f"has {len(is_local)} entries for {layers} layers")
    local_size, full_size = (keys.integer(f"attention.key_length{kind}", least=2) for kind in ("_swa", ""))
    if keys.integer("rope.dimension_count_swa", local_size) != local_size:
        raise keys.error("rope.dimension_count_swa", "is not the size of a head, which is not supported")
    inner_sizes, readers = by_layer("feed_forward_length"), keys.integer("attention.shared_kv_layers", 0)
    first_full = next((layer for layer in range(layers) if not is_local[layer]), 0)
    if keys.integer("expert_count", 0):
        config |= {
            "enable_moe_block": True,
            "num_experts": (experts := expert_config(keys, "num_experts"))["num_experts"],
            "top_k_experts": experts["num_experts_per_tok"],
            "moe_intermediate_size": keys.integer("expert_feed_forward_length", least=1),
        }
    return config | {
        "model_type": "gemma4_text",
        "num_attention_heads": keys.integer("attention.head_count", least=1),
        "num_key_value_heads": kv_heads[0],
        "head_dim": local_size,
        "per_layer_config": {
            str(layer): {"head_dim": local_size if is_local[layer] else full_size, "num_key_value_heads": count}
            for layer, count in enumerate(kv_heads)
        },
        "attention_k_eq_v": not any(f"blk.{first_full}.attn_{name}.weight" in tensors for name in ("v", "qkv")),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in is_local],
        "sliding_window": keys.integer("attention.sliding_window", least=1),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)},
            "full_attention": _full_rope(keys, tensors, full_size),
        },
        "num_kv_shared_layers": readers,
        "intermediate_size": inner_sizes[0],
        "use_double_wide_mlp": inner_sizes[-1] != inner_sizes[0],
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0),
        # No key says so, but the sizes with such embeddings are those that read an image causally.
        "use_bidirectional_attention": None if _FILE_TABLE in tensors else "vision",
        "vocab_size_per_layer_input": tensors.get(_FILE_TABLE, tensors["token_embd.weight"]).shape[0],
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
    }


def _full_rope(keys: Metadata, tensors: Tensors, head_size: int) -> Config:
    rope = rope_config(keys, tensors, head_size)
    divisors = rope.get("rope_frequency_divisors", [1.0])
    turning = divisors.count(1.0)
    is_proportional = turning and all(divisor > _STILL_DIVISOR for divisor in divisors[turning:])
    if not is_proportional or rope["rope_scaling"] or "partial_rotary_factor" in rope:
        raise CheckpointError(
            f"{keys.file_name} scales RoPE, by its keys or by {ROPE_DIVISORS}, in a way that Gemma 4 does not. "
            "Convert the model again."
        )
    return {
        "rope_type": "proportional",
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": turning / len(divisors),
    }


def restore(name: str, tensor: FileTensor, config: Config) -> Restored:
    pieces = split_gate_up(name, tensor)
    if (match := _FUSED_QKV.match(name)) and match[1] in config["per_layer_config"]:
        pieces = split_qkv(name, tensor, config | config["per_layer_config"][match[1]])
    return {name: piece for name, piece in pieces.items() if not _is_spare(name, config)}


_IN_A_LAYER = {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
GGUF_NAMES = {
    **{name: ours.replace(".mlp.experts.", ".experts.") for name, ours in gemma3.GGUF_NAMES.items()},
    **{f"blk.{{}}.{name}": f"model.layers.{{}}.{ours}" for name, ours in _IN_A_LAYER.items()},
    _FILE_TABLE: TABLE,
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
GGUF = GgufDialect("gemma4", gguf_config, GGUF_NAMES, restore)
