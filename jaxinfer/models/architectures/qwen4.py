"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5's layers between four residual streams, with sparse attention and n-grams."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures import qwen3_5, qwen3_5_moe
from jaxinfer.models.architectures.qwen3_5 import offset_norm
from jaxinfer.models.architectures.qwen4_files import DEFAULT_INDEX_WIDTH, GGUF, SAFETENSORS_NAMES
from jaxinfer.models.block import Block
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.delta_net import GatedDeltaNet
from jaxinfer.models.feed_forward import gated_mlp, read_activation
from jaxinfer.models.mtp import with_final_states
from jaxinfer.models.ngrams import NgramBlock
from jaxinfer.models.rope import read_rope
from jaxinfer.models.sparse_attention import Indexer, SparseAttention
from jaxinfer.models.streams import (
    Connection,
    StreamAttentionBlock,
    StreamEmbedding,
    StreamFeedForwardBlock,
    StreamHead,
    StreamJoin,
)

# Published configs say "full_attention" for layers that have an indexer.
INDEXED = ("full_attention", "indexed_attention")

SecondHalf = Callable[[ModelConfig, str, Connection], list[Block]]


def indexed_attention(config: ModelConfig, scope: str) -> Block:
    rope, bias = read_rope(config), config.fields.switch("attention_bias")
    indexer = Indexer(config, f"{scope}.indexer", rope, partial(offset_norm, config))
    norms = [offset_norm(config, f"{scope}.{name}_norm", config.head_dim) for name in "qk"]
    return SparseAttention(config, scope, rope, indexer, qkv_bias=bias, output_bias=bias, qk_norms=norms, gated=True)


def delta_net(config: ModelConfig, scope: str) -> Block:
    gate = config.fields.choice("output_gate_type", dict.fromkeys(("sigmoid", "silu")), read_activation(config))
    return GatedDeltaNet(config, scope, sigmoid_gate=gate == "sigmoid")


def dense_half(config: ModelConfig, scope: str, connection: Connection) -> list[Block]:
    return [StreamFeedForwardBlock(connection, gated_mlp(config, scope))]


def sparse_half(config: ModelConfig, scope: str, connection: Connection) -> list[Block]:
    shared, routed = qwen3_5_moe.shared_and_routed(config, scope)
    return [StreamFeedForwardBlock(connection, shared, parallel=True), StreamFeedForwardBlock(None, routed)]


def layer(config: ModelConfig, second_half: SecondHalf, scope: str, kind: str) -> list[Block]:
    is_indexed = kind in INDEXED
    mixer = indexed_attention(config, f"{scope}.self_attn") if is_indexed else delta_net(config, f"{scope}.linear_attn")
    return [
        StreamAttentionBlock(Connection(config, f"{scope}.attn_hyper_connection"), mixer),
        *second_half(config, f"{scope}.mlp", Connection(config, f"{scope}.mlp_hyper_connection")),
    ]


def build(config: ModelConfig, second_half: SecondHalf) -> Decoder:
    kinds = qwen3_5.layer_kinds(config, ("linear_attention", *INDEXED))
    layers = [layer(config, second_half, f"model.layers.{index}", kind) for index, kind in enumerate(kinds)]
    with_ngrams = config.fields.items("ple_layer_ids")
    if not all(type(number) is int and 1 <= number <= len(layers) for number in with_ngrams):
        config.fields.reject("ple_layer_ids", f"a list of layers, which count from 1 to {len(layers)}")
    for table_number, number in enumerate(sorted(set(with_ngrams))):
        layers[number - 1].insert(0, NgramBlock(config, f"model.layers.{number - 1}.ple", table_number))
    return Decoder(StreamEmbedding(config), layers, StreamHead(config, "model.hyper_connection_mixer"))


def build_mtp(config: ModelConfig, second_half: SecondHalf) -> Decoder:
    config.fields.refuse("mtp_use_dedicated_embeddings")
    own = config.fields.section("mtp")
    own.refuse("mtp_use_hidden_state_from_layer")
    for fields, name in ((own, "layer_types"), (config.fields, "mtp_layer_types")):
        if any(kind not in INDEXED for kind in fields.items(name)):
            fields.reject(name, "a list of 'full_attention', since jaxinfer implements no other kind of MTP layer")
    join = StreamJoin(config, "mtp", partial(offset_norm, config))
    blocks = [join, *layer(config, second_half, "mtp.layers.0", "indexed_attention")]
    head = StreamHead(config, "mtp.hyper_connection_mixer")
    return with_final_states(Decoder(StreamEmbedding(config), [blocks], head))


DEFAULTS = qwen3_5.DEFAULTS | {"num_key_value_heads": 2, "partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320}
INDEXER = {
    "indexer_kv_heads": 1,
    "indexer_head_dim": DEFAULT_INDEX_WIDTH,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
    "split_ngram_parts": 512,
}

QWEN4 = Architecture(
    partial(build, second_half=dense_half),
    DEFAULTS | INDEXER | {"indexer_n_heads": 16, "intermediate_size": 12288},
    safetensors=SAFETENSORS_NAMES,
    mtp=partial(build_mtp, second_half=dense_half),
    optional_tensors=("mtp.",),
    context_extension="YaRN",
)
QWEN4_EXP = replace(
    QWEN4,
    build=partial(build, second_half=sparse_half),
    defaults=qwen3_5_moe.DEFAULTS | DEFAULTS | NGRAMS | {"num_experts": 512, "num_experts_per_tok": 10},
    accepts=("shared_expert_intermediate_size",),
    gguf=GGUF,
    mtp=partial(build_mtp, second_half=sparse_half),
)
QWEN4_MOE = replace(QWEN4_EXP, defaults={**QWEN4_EXP.defaults, **INDEXER, "indexer_n_heads": 4}, gguf=None)
