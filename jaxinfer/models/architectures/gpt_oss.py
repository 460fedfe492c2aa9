"""gpt-oss: attention with sinks and alternating windows, and experts with biases and a clamped SwiGLU."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinfer.formats.gguf.config import Config, decoder_config, expert_config, has_attention_bias
from jaxinfer.formats.gguf.dialect import NAMES, GgufDialect, split_qkv
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import Tensors
from jaxinfer.formats.safetensors.interleaved import take_interleaved_experts
from jaxinfer.formats.safetensors.names import SafetensorsNames
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.llama import pre_norm_decoder
from jaxinfer.models.attention import Attention, heads_of
from jaxinfer.models.config import MAX_EXPERTS, ConfigFields, ModelConfig, rope_section
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import Experts, Router
from jaxinfer.models.rope import read_rope
from jaxinfer.models.weights import Vector

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True)
class ClampedSwiglu:
    sharpness: float
    limit: float

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.sharpness * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)


def build(config: ModelConfig) -> Decoder:
    fields, rope = config.fields, read_rope(config)
    bias, count = fields.switch("attention_bias", True), fields.count("num_local_experts", most=MAX_EXPERTS)
    gating = ClampedSwiglu(fields.number("swiglu_alpha", 1.702), fields.number("swiglu_limit", 7.0))

    def attention(scope: str, layer: int) -> Attention:
        window = config.sliding_window if config.is_sliding(layer, layer % 2 == 0) else None
        sinks = Vector(f"{scope}.sinks", heads_of(config).queries(1), role="bias")
        return Attention(config, scope, rope, qkv_bias=bias, output_bias=bias, window=window, sinks=sinks)

    def experts(scope: str, _: int) -> Experts:
        router = Router(config, f"{scope}.router", count, renormalize=True, bias=True)
        return Experts(config, scope, router, fields.count("intermediate_size"), gating=gating, bias=True)

    return pre_norm_decoder(config, attention, experts)


def respell(fields: ConfigFields) -> Config:
    spelled: Config = {} if rope_section(fields).values else {"rope_parameters": YARN}
    return spelled | ({"num_local_experts": fields.count("num_experts")} if fields.has("num_experts") else {})


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    config = decoder_config(keys, tensors) | expert_config(keys, "num_local_experts")
    rope = config["rope_scaling"] or {"rope_type": "default"}
    return config | {
        "model_type": "gpt_oss",
        "intermediate_size": keys.integer("expert_feed_forward_length", config["intermediate_size"], least=1),
        "attention_bias": has_attention_bias(tensors),
        "sliding_window": keys.integer("attention.sliding_window", least=1),
        # Older files have no key for this, and the models were trained without it.
        "rope_scaling": rope | {"truncate": keys.switch("rope.scaling.yarn_truncate", False)},
    }


GGUF_NAMES = NAMES | {
    "blk.{}.attn_sinks.weight": "model.layers.{}.self_attn.sinks",
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate_inp": "model.layers.{}.mlp.router",
    "blk.{}.ffn_gate_exps.bias": "model.layers.{}.mlp.experts.gate_proj.bias",
    "blk.{}.ffn_up_exps.bias": "model.layers.{}.mlp.experts.up_proj.bias",
    "blk.{}.ffn_down_exps.bias": "model.layers.{}.mlp.experts.down_proj.bias",
}

GPT_OSS = Architecture(
    build,
    {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131072,
        "rope_theta": 150_000,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
    },
    respell,
    safetensors=SafetensorsNames(fused_experts={}, take=take_interleaved_experts),
    gguf=GgufDialect("gpt-oss", gguf_config, GGUF_NAMES, split_qkv),
    overflows_float16=True,
    context_extension="YaRN",
)
