"""How files spell DeepSeek V3, and the GLM models that have its experts and its MTP head."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.gguf.config import Config, expert_config, model_config, rope_config
from jaxinfer.formats.gguf.dialect import MTP_NAMES, NAMES, GgufDialect, Restored, split_gate_up, with_mtp_names
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import FileTensor, Tensors
from jaxinfer.formats.reordering import take_outputs, transpose_runs
from jaxinfer.formats.safetensors.names import SafetensorsNames
from jaxinfer.models.config import ConfigFields
from jaxinfer.models.latent_attention import LatentSizes

_IN_A_LAYER = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
}
GGUF_NAMES = with_mtp_names(NAMES | {"blk.{}." + name: "model.layers.{}." + ours for name, ours in _IN_A_LAYER.items()})

_LAYER_TENSOR = re.compile(r"(?:model\.layers|blk)\.(\d{1,9})\.(.+)")
_VOCABULARY_COPY = re.compile(r"(nextn\.)?(embed_tokens|shared_head[._]head)\.")
_SIGMOID = 2
"""As a GGUF's `expert_gating_func`."""


def with_mtp_renamed(name: str, tensor: Any, config: Mapping[str, Any]) -> dict[str, Any]:
    """Both formats hold MTP heads as layers after the last.

    Only the first head is kept, less its copies of the model's embedding and output matrix.
    """
    fields, match = ConfigFields(config), _LAYER_TENSOR.fullmatch(name)
    if not match or (depth := int(match[1]) - fields.count("num_hidden_layers")) < 0:
        return {name: tensor}
    if depth >= fields.count("num_nextn_predict_layers", fields.count("num_mtp_layers", 0, least=0), least=0):
        return {name: tensor}
    if depth or _VOCABULARY_COPY.match(match[2]):
        return {}
    if name.startswith("blk."):
        return {f"mtp.0.{match[2]}": tensor}
    module, _, parameter = match[2].rpartition(".")
    return {f"{MTP_NAMES.get(module.replace('.', '_'), f'mtp.layers.0.{module}')}.{parameter}": tensor}


def safetensors_names(defaults: Mapping[str, Any]) -> SafetensorsNames:
    return SafetensorsNames(restore=partial(_restore_safetensors, defaults))


def _restore_safetensors(
    defaults: Mapping[str, Any], name: str, tensor: StoredTensor, config: Mapping[str, Any]
) -> Mapping[str, StoredTensor]:
    # A quantizer may add a bias of zeros, which is let through only beside a weight of the same name.
    parts = {name.replace("kv_b_proj.bias", "v_b_proj.bias"): tensor}
    if name.endswith(".kv_b_proj.weight"):
        parts = _split_keys_and_values(name, tensor, {**defaults, **config})
    return {new: each for part in parts.items() for new, each in with_mtp_renamed(*part, config).items()}


def _split_keys_and_values(name: str, tensor: StoredTensor, config: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """The tensor has each head's keys and then its values."""
    sizes = LatentSizes.read(ConfigFields(config))
    if tensor.shape != (shape := (sizes.heads * (sizes.plain + sizes.value), sizes.latent)):
        raise CheckpointError(
            f"{name} in {tensor.file} has the shape {list(tensor.shape)}, and the config calls for {list(shape)}. "
            "The config and the weights may come from different models: download both again."
        )
    keys, values = np.split(np.arange(shape[0]).reshape(sizes.heads, -1), [sizes.plain], axis=1)
    return {
        name.replace("kv_b", "k_b"): transpose_runs(take_outputs(tensor, keys.reshape(-1)), sizes.heads),
        name.replace("kv_b", "v_b"): take_outputs(tensor, values.reshape(-1)),
    }


def layers_config(keys: Metadata, tensors: Tensors) -> Config:
    """All that a GGUF says of the layers beside their attention."""
    blocks = keys.integer("block_count", least=1)
    layers = blocks - keys.integer("nextn_predict_layers", 0, most=blocks - 1)
    config = {
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": blocks - layers,
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0),
    }
    if config["first_k_dense_replace"] >= blocks:
        return config
    # GLM-4.7-Flash's files name no function, but only a sigmoid router has this bias.
    has_bias = any(name.endswith(".exp_probs_b.bias") for name in tensors)
    if keys.integer("expert_gating_func", 0) not in (0, _SIGMOID) or not has_bias:
        raise keys.error(
            "expert_gating_func", "is not a sigmoid with a bias. Other routing, such as DeepSeek V2's, is not supported"
        )
    groups = keys.integer("expert_group_count", 1) or 1
    return config | {
        **expert_config(keys, "n_routed_experts"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length", least=1),
        "n_shared_experts": keys.integer("expert_shared_count"),
        "norm_topk_prob": keys.switch("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "n_group": groups,
        "topk_group": keys.integer("expert_group_used_count", groups) or groups,
    }


def restore_layers(parts: Restored, config: Config) -> Restored:
    """What is left to undo in a GGUF's tensors once those of attention are restored."""
    restored: dict[str, FileTensor | StoredTensor] = {}
    for part in parts.items():
        for name, tensor in with_mtp_renamed(*part, config).items():
            restored |= split_gate_up(name, tensor)
    return restored


def _gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    if keys.number("attention.temperature_scale", 0.0):
        raise keys.error("attention.temperature_scale", "is not supported")
    # In newer files, the plain lengths are those of the cache.
    attention, ending = keys.under("attention"), "_mla" if "attention.key_length_mla" in keys else ""
    rotated = keys.integer("rope.dimension_count", least=2, most=2**12)
    config = model_config(keys, tensors) | layers_config(keys, tensors) | rope_config(keys, tensors, rotated)
    if config["rope_scaling"] and (multiplier := keys.number("rope.scaling.yarn_log_multiplier", 0.0)):
        # The file has a tenth of one field, and llama.cpp takes the other to be equal.
        config["rope_scaling"] |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    return config | {
        "model_type": "deepseek_v3",
        "intermediate_size": keys.integer("feed_forward_length", least=1),
        "num_attention_heads": attention.integer("head_count", least=1),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "q_lora_rank": attention.integer("q_lora_rank", 0) or None,
        "kv_lora_rank": attention.integer("kv_lora_rank", least=1),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": attention.integer(f"key_length{ending}", least=rotated + 1) - rotated,
        "v_head_dim": attention.integer(f"value_length{ending}", least=1),
    }


def _restore_gguf(name: str, tensor: FileTensor, config: Config) -> Restored:
    if name.endswith(".attn_kv_b.weight"):
        return restore_layers(_split_keys_and_values(name, tensor.stored(), config), config)
    if name.endswith((".attn_k_b.weight", ".attn_v_b.weight")) and len(tensor.shape) == 3:
        heads, outputs, inputs = tensor.shape
        tensor = replace(tensor, shape=(heads * outputs, inputs))
    return restore_layers({name: tensor}, config)


GGUF = GgufDialect("deepseek2", _gguf_config, GGUF_NAMES, _restore_gguf)
