"""Qwen3.5 to 3.8: Gated DeltaNet in most layers, gated attention in the rest, and norms that are stored less one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.qwen3_5_files import SAFETENSORS_NAMES, gguf_dialect
from jaxinfer.models.attention import Attention
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import AttentionBlock, Embedding, FeedForwardBlock, Head
from jaxinfer.models.config import ModelConfig, rope_section
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.delta_net import GatedDeltaNet
from jaxinfer.models.feed_forward import gated_mlp
from jaxinfer.models.layers import Norm, norm_scale
from jaxinfer.models.mtp import mtp_decoder
from jaxinfer.models.rope import read_rope
from jaxinfer.models.vision.qwen import QWEN_TOWER

SecondHalf = Callable[[ModelConfig, str, int, Norm], list[Block]]
"""Makes what follows a layer's attention, from its scope, the layer's index and its norm."""


def offset_norm(config: ModelConfig, scope: str, width: int | None = None) -> Norm:
    return Norm(norm_scale(scope, width or config.hidden_size), config.fields.number("rms_norm_eps"), scale_offset=1.0)


def gated_attention(config: ModelConfig, scope: str) -> Attention:
    """M-RoPE gives a text token the same position on every axis, which is plain RoPE."""
    norms = [offset_norm(config, f"{scope}.{name}_norm", config.head_dim) for name in "qk"]
    bias = config.fields.switch("attention_bias")
    parameters = rope_section(config.fields)
    sections = parameters.items("mrope_section") or [11, 11, 10]
    if len(sections) < 3 or not all(isinstance(pairs, int) for pairs in sections):
        parameters.reject("mrope_section", "three whole numbers")
    rope = replace(read_rope(config), grid_pairs=(sections[1], sections[2]))
    return Attention(config, scope, rope, qkv_bias=bias, output_bias=bias, qk_norms=norms, gated=True)


def dense_half(config: ModelConfig, scope: str, index: int, norm: Norm) -> list[Block]:
    return [FeedForwardBlock(norm, gated_mlp(config, scope))]


def layer(config: ModelConfig, second_half: SecondHalf, scope: str, index: int, kind: str) -> list[Block]:
    is_linear = kind == "linear_attention"
    mixer = (
        GatedDeltaNet(config, f"{scope}.linear_attn") if is_linear else gated_attention(config, f"{scope}.self_attn")
    )
    return [
        AttentionBlock(offset_norm(config, f"{scope}.input_layernorm"), mixer),
        *second_half(config, f"{scope}.mlp", index, offset_norm(config, f"{scope}.post_attention_layernorm")),
    ]


def layer_kinds(config: ModelConfig, known: tuple[str, ...] = ("linear_attention", "full_attention")) -> list[str]:
    fields, count = config.fields, config.layer_count
    interval = fields.count("full_attention_interval", 4)
    kinds = fields.items("layer_types") or [
        "linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)
    ]
    if len(kinds) != count or any(kind not in known for kind in kinds):
        fields.reject("layer_types", f"{count} of {' or '.join(map(repr, known))}")
    return kinds


def build(config: ModelConfig, second_half: SecondHalf = dense_half) -> Decoder:
    fields = config.fields
    fields.choice("output_gate_type", dict.fromkeys(("silu", "swish")), "silu")
    if not fields.switch("attn_output_gate", True):
        fields.reject("attn_output_gate", "true, since jaxinfer does not implement this architecture without the gate")
    kinds = layer_kinds(config)
    layers = [layer(config, second_half, f"model.layers.{index}", index, kind) for index, kind in enumerate(kinds)]
    return Decoder(Embedding(config), layers, Head(config, offset_norm(config, "model.norm")))


def build_mtp(config: ModelConfig, second_half: SecondHalf = dense_half) -> Decoder:
    config.fields.refuse("mtp_use_dedicated_embeddings")
    blocks = layer(config, second_half, "mtp.layers.0", 0, "full_attention")
    return mtp_decoder(config, blocks, partial(offset_norm, config))


DEFAULTS = {
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

QWEN3_5 = Architecture(
    build,
    DEFAULTS | {"num_key_value_heads": 4},
    safetensors=SAFETENSORS_NAMES,
    gguf=gguf_dialect("qwen35", "qwen3_5_text"),
    mtp=build_mtp,
    towers=(QWEN_TOWER,),
    optional_tensors=("mtp.",),
    context_extension="YaRN",
)
