"""Llama, and the pre-norm decoder that most later architectures keep."""

from collections.abc import Callable
from functools import partial

from jaxinfer.formats.gguf.config import Config, decoder_config, expert_config, has_attention_bias
from jaxinfer.formats.gguf.dialect import GgufDialect, split_qkv
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import Tensors
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.attention import Attention
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import AttentionBlock, Embedding, FeedForwardBlock, Head
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import FeedForward, gated_mlp
from jaxinfer.models.layers import Norm, norm_scale
from jaxinfer.models.rope import read_rope
from jaxinfer.models.vision.siglip import SMOLVLM_TOWER


def rms_norm(config: ModelConfig, scope: str, width: int | None = None) -> Norm:
    return Norm(norm_scale(scope, width or config.hidden_size), config.fields.number("rms_norm_eps", 1e-6))


def pre_norm_decoder(
    config: ModelConfig,
    attention: Callable[[str, int], Block],
    feed_forward: Callable[[str, int], FeedForward],
    *,
    embedding_scale: float = 1.0,
    update_scale: float = 1.0,
    logit_scale: float = 1.0,
) -> Decoder:
    """Each half of a layer is made from its scope and the layer's index."""

    def layer(index: int) -> list[Block]:
        scope = f"model.layers.{index}"
        first, second = (rms_norm(config, f"{scope}.{name}_layernorm") for name in ("input", "post_attention"))
        return [
            AttentionBlock(first, attention(f"{scope}.self_attn", index), scale=update_scale),
            FeedForwardBlock(second, feed_forward(f"{scope}.mlp", index), scale=update_scale),
        ]

    layers = [layer(index) for index in range(config.layer_count)]
    head = Head(config, rms_norm(config, "model.norm"), scale=logit_scale)
    return Decoder(Embedding(config, scale=embedding_scale), layers, head)


def build(config: ModelConfig) -> Decoder:
    rope, bias = read_rope(config), config.fields.switch("attention_bias")
    return pre_norm_decoder(
        config,
        lambda scope, _: Attention(config, scope, rope, qkv_bias=bias, output_bias=bias),
        lambda scope, _: gated_mlp(config, scope, bias=config.fields.switch("mlp_bias")),
    )


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    """Mistral is the same model to the converter, which drops its window. Mixtral differs by its experts."""
    config = decoder_config(keys, tensors)
    if keys.integer("expert_count", 0):
        return config | {"model_type": "mixtral", **expert_config(keys, "num_local_experts")}
    return config | {
        "model_type": "llama",
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "attention_bias": has_attention_bias(tensors),
    }


LLAMA = Architecture(
    build,
    {"max_position_embeddings": 2048},
    gguf=GgufDialect("llama", gguf_config, restore=partial(split_qkv, paired_rotary_rows=True)),
    towers=(SMOLVLM_TOWER,),
)
