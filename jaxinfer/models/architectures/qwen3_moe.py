"""Qwen3-MoE: Qwen3 with a mixture of experts in all or some layers."""

from jaxinfer.models.architectures.llama import pre_norm_decoder
from jaxinfer.models.architectures.qwen2 import DEFAULTS
from jaxinfer.models.architectures.qwen3 import normed_attention
from jaxinfer.models.config import MAX_EXPERTS, ModelConfig
from jaxinfer.models.decoder import Architecture, Decoder
from jaxinfer.models.feed_forward import Experts, GatedMLP, gated_mlp
from jaxinfer.models.rope import read_rope


def build(config: ModelConfig) -> Decoder:
    rope, fields = read_rope(config), config.fields
    window = config.sliding_window if fields.switch("use_sliding_window") else None
    experts_field = "num_local_experts" if fields.has("num_local_experts") else "num_experts"
    experts = fields.count(experts_field, 128, least=0, most=MAX_EXPERTS)

    def feed_forward(scope: str, layer: int) -> GatedMLP | Experts:
        if (
            not experts
            or layer in fields.items("mlp_only_layers")
            or (layer + 1) % fields.count("decoder_sparse_step", 1)
        ):
            return gated_mlp(config, scope)
        inner_size, renormalize = fields.count("moe_intermediate_size", 768), fields.switch("norm_topk_prob")
        return Experts(config, scope, experts=experts, inner_size=inner_size, renormalize=renormalize)

    return pre_norm_decoder(config, lambda scope, _: normed_attention(config, scope, rope, window), feed_forward)


QWEN3_MOE = Architecture(
    build, DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8}, context_extension="YaRN"
)
