"""Granite 3, dense or with experts: Llama with factors on its embedding, scores, updates and logits."""

from collections.abc import Callable
from dataclasses import replace

from jaxinfer.formats.gguf.config import Config, decoder_config, expert_config, has_attention_bias
from jaxinfer.formats.gguf.dialect import GgufDialect, Restored, split_gate_up, split_qkv
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import FileTensor, Tensors
from jaxinfer.formats.safetensors.names import RENAMES, SafetensorsNames
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.llama import pre_norm_decoder
from jaxinfer.models.attention import Attention
from jaxinfer.models.config import MAX_EXPERTS, ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import Experts, FeedForward, Router, gated_mlp
from jaxinfer.models.rope import read_rope


def scaled_decoder(config: ModelConfig, feed_forward: Callable[[str, int], FeedForward]) -> Decoder:
    fields, rope = config.fields, read_rope(config)
    bias, scale = fields.switch("attention_bias"), fields.number("attention_multiplier", 1.0)
    return pre_norm_decoder(
        config,
        lambda scope, _: Attention(config, scope, rope, qkv_bias=bias, output_bias=bias, scale=scale),
        feed_forward,
        embedding_scale=fields.number("embedding_multiplier", 1.0),
        update_scale=fields.number("residual_multiplier", 1.0),
        logit_scale=1 / fields.number("logits_scaling", 1.0),
    )


def build(config: ModelConfig) -> Decoder:
    return scaled_decoder(config, lambda scope, _: gated_mlp(config, scope, bias=config.fields.switch("mlp_bias")))


def build_moe(config: ModelConfig) -> Decoder:
    def experts(scope: str, _: int) -> Experts:
        count = config.fields.count("num_local_experts", most=MAX_EXPERTS)
        router = Router(config, f"{scope}.gate", count, renormalize=True)
        return Experts(config, scope, router, config.fields.count("intermediate_size"))

    return scaled_decoder(config, experts)


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    if not keys.switch("rope.scaling.finetuned", True):
        raise keys.error("rope.scaling.finetuned", "is false, which turns RoPE off for Granite. That is not supported")
    config = decoder_config(keys, tensors)
    config |= {
        "attention_bias": has_attention_bias(tensors),
        "attention_multiplier": keys.number("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": keys.number("logit_scale", 0.0) or 1.0,
    }
    if keys.integer("expert_count", 0):
        return config | {"model_type": "granitemoe", **expert_config(keys, "num_local_experts")}
    return config | {"model_type": "granite", "mlp_bias": "blk.0.ffn_up.bias" in tensors}


def restore(name: str, tensor: FileTensor, config: Config) -> Restored:
    if ".ffn_gate_up_exps." in name:
        return split_gate_up(name, tensor)
    return split_qkv(name, tensor, config, paired_rotary_rows=True)


EXPERT_RENAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.input_linear\.": ".mlp.experts.gate_up_proj.",
    r"\.mlp\.output_linear\.": ".mlp.experts.down_proj.",
    r"\.mlp\.router(\.layer)?\.": ".mlp.gate.",
}

GRANITE = Architecture(
    build,
    {"max_position_embeddings": 2048},
    accepts=("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"),
    gguf=GgufDialect("granite", gguf_config, restore=restore, other_names=("granitemoe",)),
)
GRANITE_MOE = replace(
    GRANITE,
    build=build_moe,
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    safetensors=SafetensorsNames(RENAMES | EXPERT_RENAMES),
)
