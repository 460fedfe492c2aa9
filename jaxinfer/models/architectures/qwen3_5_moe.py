"""Qwen3.5 to 3.8 with experts, one of which every token shares."""

from dataclasses import replace
from functools import partial

from jaxinfer.models.architectures import qwen3_5
from jaxinfer.models.architectures.qwen3_5_files import gguf_dialect
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import FeedForwardBlock
from jaxinfer.models.config import MAX_EXPERTS, ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import Experts, Router, SharedExpert
from jaxinfer.models.layers import Norm


def shared_and_routed(config: ModelConfig, scope: str) -> tuple[SharedExpert, Experts]:
    fields = config.fields
    experts = fields.count("num_experts", most=MAX_EXPERTS)
    router = Router(config, f"{scope}.gate", experts, renormalize=fields.switch("norm_topk_prob", True))
    shared = SharedExpert(config, f"{scope}.shared_expert", fields.count("shared_expert_intermediate_size"))
    return shared, Experts(config, scope, router, fields.count("moe_intermediate_size"))


def sparse_half(config: ModelConfig, scope: str, index: int, norm: Norm) -> list[Block]:
    shared, routed = shared_and_routed(config, scope)
    return [FeedForwardBlock(norm, shared, parallel=True), FeedForwardBlock(None, routed)]


def build(config: ModelConfig) -> Decoder:
    if not config.fields.switch("norm_topk_prob", True):
        config.fields.reject("norm_topk_prob", "true, since this architecture always renormalises")
    return qwen3_5.build(config, sparse_half)


DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

QWEN3_5_MOE = replace(
    qwen3_5.QWEN3_5,
    build=build,
    mtp=partial(qwen3_5.build_mtp, second_half=sparse_half),
    defaults=DEFAULTS | {"num_experts": 256, "num_experts_per_tok": 8},
    accepts=("shared_expert_intermediate_size",),
    gguf=gguf_dialect("qwen35moe", "qwen3_5_moe_text"),
)
