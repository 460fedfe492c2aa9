"""DeepSeek V3 and GLM-4.7-Flash: latent attention, a few dense layers, and then experts with sigmoid routing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jaxinfer.formats.gguf.config import Config
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.deepseek_v3_files import GGUF, safetensors_names
from jaxinfer.models.architectures.llama import rms_norm
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import AttentionBlock, Embedding, FeedForwardBlock, Head
from jaxinfer.models.config import MAX_EXPERTS, ConfigFields, ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import Experts, SigmoidRouter, gated_mlp
from jaxinfer.models.latent_attention import LatentAttention
from jaxinfer.models.mtp import mtp_decoder

MakeAttention = Callable[[ModelConfig, str], Block]


def layer(config: ModelConfig, attention: MakeAttention, scope: str, kind: str) -> list[Block]:
    fields, mlp, norm = config.fields, f"{scope}.mlp", rms_norm(config, f"{scope}.post_attention_layernorm")
    first = AttentionBlock(rms_norm(config, f"{scope}.input_layernorm"), attention(config, f"{scope}.self_attn"))
    if kind == "dense":
        return [first, FeedForwardBlock(norm, gated_mlp(config, mlp))]
    count, size = fields.count("n_routed_experts", most=MAX_EXPERTS), fields.count("moe_intermediate_size")
    router = SigmoidRouter(config, f"{mlp}.gate", count, bias=f"{mlp}.gate.e_score_correction_bias")
    experts = Experts(config, mlp, router, size)
    if not (shared_count := fields.count("n_shared_experts", least=0)):
        return [first, FeedForwardBlock(norm, experts)]
    shared = gated_mlp(config, f"{mlp}.shared_experts", inner_size=shared_count * size)
    return [first, FeedForwardBlock(norm, shared, parallel=True), FeedForwardBlock(None, experts)]


def build(config: ModelConfig, attention: MakeAttention = LatentAttention) -> Decoder:
    fields, count = config.fields, config.layer_count
    fields.choice("scoring_func", {"sigmoid": None}, "sigmoid")
    fields.choice("topk_method", {"noaux_tc": None}, "noaux_tc")
    if fields.count("moe_layer_freq", 1) != 1:
        fields.reject("moe_layer_freq", "1, since jaxinfer does not implement dense layers among this model's experts")
    dense = fields.count("first_k_dense_replace", least=0)
    kinds = fields.items("mlp_layer_types") or ["dense" if index < dense else "sparse" for index in range(count)]
    if len(kinds) != count or any(kind not in ("dense", "sparse") for kind in kinds):
        fields.reject("mlp_layer_types", f"{count} of 'dense' or 'sparse'")
    layers = [layer(config, attention, f"model.layers.{index}", kind) for index, kind in enumerate(kinds)]
    return Decoder(Embedding(config), layers, Head(config, rms_norm(config, "model.norm")))


def build_mtp(config: ModelConfig, attention: MakeAttention = LatentAttention) -> Decoder:
    return mtp_decoder(config, layer(config, attention, "mtp.layers.0", "sparse"), partial(rms_norm, config))


def respell(fields: ConfigFields) -> Config:
    """Any `head_dim` is ignored, as in transformers."""
    if fields.count("qk_rope_head_dim") % 2:
        fields.reject("qk_rope_head_dim", "even")
    if fields.number("partial_rotary_factor", 1.0) != 1:
        fields.reject("partial_rotary_factor", "1, since qk_rope_head_dim says how much is rotated")
    return {"head_dim": fields.count("qk_rope_head_dim")}


DEFAULTS = {
    "max_position_embeddings": 4096,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
GLM_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}

DEEPSEEK_V3 = Architecture(
    build,
    DEFAULTS,
    respell=respell,
    accepts=("n_shared_experts",),
    safetensors=safetensors_names(DEFAULTS),
    gguf=GGUF,
    mtp=build_mtp,
    optional_tensors=("mtp.",),
)
GLM4_MOE_LITE = replace(DEEPSEEK_V3, defaults=GLM_DEFAULTS, safetensors=safetensors_names(GLM_DEFAULTS))
