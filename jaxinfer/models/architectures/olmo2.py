"""OLMo 2: a norm after each half of a layer and none before it, and one norm over all heads' queries or keys."""

from jaxinfer.formats.gguf.config import Config, decoder_config, has_attention_bias
from jaxinfer.formats.gguf.dialect import NAMES, GgufDialect, split_qkv
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import Tensors
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.llama import rms_norm
from jaxinfer.models.attention import Attention, qkv_axes
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import AttentionBlock, Embedding, FeedForwardBlock, Head
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import gated_mlp
from jaxinfer.models.joint_norm import JointNorm
from jaxinfer.models.rope import read_rope
from jaxinfer.models.weights import Vector


def build(config: ModelConfig) -> Decoder:
    rope, bias = read_rope(config), config.fields.switch("attention_bias")
    epsilon = config.fields.number("rms_norm_eps")

    def layer(scope: str) -> list[Block]:
        inner = f"{scope}.self_attn"
        scales = (
            Vector(f"{inner}.{name}_norm.weight", axis) for name, axis in zip("qk", qkv_axes(config), strict=False)
        )
        norms = [JointNorm(scale, epsilon) for scale in scales]
        attention = Attention(config, inner, rope, qkv_bias=bias, output_bias=bias, qk_norms=norms)
        mlp = gated_mlp(config, f"{scope}.mlp")
        return [
            AttentionBlock(None, attention, output_norm=rms_norm(config, f"{scope}.post_attention_layernorm")),
            FeedForwardBlock(None, mlp, output_norm=rms_norm(config, f"{scope}.post_feedforward_layernorm")),
        ]

    layers = [layer(f"model.layers.{index}") for index in range(config.layer_count)]
    return Decoder(Embedding(config), layers, Head(config, rms_norm(config, "model.norm")))


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    if keys.integer("attention.sliding_window", 0):
        raise keys.error("attention.sliding_window", "is set, so this is OLMo 3, which is not supported")
    return decoder_config(keys, tensors) | {"model_type": "olmo2", "attention_bias": has_attention_bias(tensors)}


GGUF_NAMES = NAMES | {
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}

OLMO2 = Architecture(
    build,
    {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    gguf=GgufDialect("olmo2", gguf_config, GGUF_NAMES, split_qkv),
)
