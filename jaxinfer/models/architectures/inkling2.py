"""Inkling 2: attention residuals, relative bias and short convolutions, with layers that may run several times."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxinfer.formats.gguf.config import Config
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.inkling2_files import GGUF, LOOP_GGUF, SAFETENSORS
from jaxinfer.models.architectures.llama import rms_norm
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import Embedding
from jaxinfer.models.config import MAX_EXPERTS, MAX_LAYERS, ConfigFields, ModelConfig
from jaxinfer.models.convolution import ResidualConvolution
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.depth import (
    FirstAttention,
    Inputs,
    LayerEnd,
    MessageGate,
    Mix,
    SpanAttention,
    SpanCounts,
    SpanExperts,
    SpanHead,
)
from jaxinfer.models.feed_forward import Experts, SigmoidRouter
from jaxinfer.models.relative_attention import RelativeAttention, RelativeSettings
from jaxinfer.models.weights import Axis, Heads
from jaxinfer.quant.encoding import ceil_div

SLIDING, FULL = "hybrid_sliding", "hybrid"
FULL_LAYER_PERIOD = 6


class Loop(NamedTuple):
    layers: range
    passes: int
    gate_rank: int


NO_LOOP = Loop(range(0), 1, 0)


@dataclass(frozen=True)
class CappedGating:
    """SwiGLU whose two linear factors are soft-capped. The sigmoid sees the gate as it is."""

    gate_cap: float
    up_cap: float

    def __call__(self, gate: Array, up: Array) -> Array:
        capped = self.gate_cap * self.up_cap * jnp.tanh(gate / self.gate_cap) * jnp.tanh(up / self.up_cap)
        return capped * jax.nn.sigmoid(gate)


def decoder(config: ModelConfig, loop: Loop = NO_LOOP) -> Decoder:
    fields, count, width = config.fields, config.layer_count, config.hidden_size
    span = fields.count("n_layers_per_attn_res_block")
    counts = SpanCounts(ceil_div(count, span), len(loop.layers) // span)
    visits = [(index, 0) for index in range(loop.layers.stop)]
    visits += [(index, turn) for turn in range(1, loop.passes) for index in loop.layers]
    visits += [(index, 0) for index in range(loop.layers.stop, count)]

    def ends(index: int, turn: int) -> Literal["span", "pass"] | None:
        if index + 1 == loop.layers.stop and turn + 1 < loop.passes:
            return "pass"
        return "span" if (index + 1) % span == 0 and index + 1 < count else None

    def layer(index: int, turn: int) -> list[Block]:
        """Every pass names the same weights, and states of its own."""
        scope, settings = f"model.layers.{index}", attention_settings(config, index)
        states = f"{scope}.pass_{turn}"

        def inputs(half: str, norms: list[str], streams: list[str]) -> Inputs:
            mix = Mix(f"{scope}.{half}_input.query", width, len(norms)) if index or half == "mlp" else None
            scopes = [f"{scope}.{name}_message_gate" for name in streams if turn]
            gates = [MessageGate(each, width, loop.gate_rank, settings.epsilon) for each in scopes]
            return Inputs(mix, gates, [rms_norm(config, f"{scope}.{name}_layernorm") for name in norms])

        def convolution(half: str) -> ResidualConvolution:
            name, taps = f"post_{half}_convolution", settings.convolution_width
            return ResidualConvolution(f"{scope}.{name}", f"{states}.{name}", Axis("hidden", width), taps)

        qkv = inputs("attention", ["input"] if settings.window else ["q_input", "k_input", "v_input"], ["q", "k", "v"])
        attention = RelativeAttention(f"{scope}.self_attn", states, settings, qkv.count)
        block = SpanAttention(qkv, attention, convolution("attention"))
        return [
            block if index else FirstAttention(rms_norm(config, "model.embed_norm"), counts, block),
            SpanExperts(inputs("mlp", ["post_attention"], ["mlp"]), experts(config, f"{scope}.mlp")),
            LayerEnd(convolution("mlp"), ends(index, turn)),
        ]

    embedding = Embedding(replace(config, vocab_size=fields.count("embedding_rows")))
    embedding.hidden_width = counts.values_per_token(width)
    mix, soft_cap = Mix("model.final_input.query", width), fields.number("final_logit_softcapping")
    head = SpanHead(config, mix, rms_norm(config, "model.norm"), soft_cap=soft_cap)
    return Decoder(embedding, [layer(*visit) for visit in visits], head)


def attention_settings(config: ModelConfig, layer: int) -> RelativeSettings:
    fields, kinds = config.fields, config.fields.items("layer_types")
    if len(kinds) != config.layer_count or kinds[layer] not in (SLIDING, FULL):
        fields.reject("layer_types", f"{config.layer_count} of {SLIDING!r} or {FULL!r}")
    window = fields.count("sliding_window_size") if kinds[layer] == SLIDING else None
    prefix = "swa_" if window else ""
    heads = Heads(*(fields.count(prefix + name) for name in ("num_attention_heads", "num_key_value_heads", "head_dim")))
    if heads.count % heads.kv_count:
        fields.reject(f"{prefix}num_key_value_heads", f"a divisor of {prefix}num_attention_heads ({heads.count})")
    is_sharpened = not window and fields.values["log_scaling_alpha"] != 0
    return RelativeSettings(
        config.hidden_size,
        heads,
        window,
        profiles=fields.count("d_rel"),
        extent=window or fields.count("rel_extent"),
        query_limit=fields.number("qk_l2_clip_threshold"),
        profile_limit=fields.number("rel_l2_clip_threshold"),
        convolution_width=fields.count("conv_kernel_size", least=2),
        token_taps=not window,
        sharpening=(fields.count("log_scaling_n_floor"), fields.number("log_scaling_alpha")) if is_sharpened else None,
        epsilon=fields.number("rms_norm_eps"),
    )


def experts(config: ModelConfig, scope: str) -> Experts:
    fields, count = config.fields, config.fields.count("n_routed_experts", most=MAX_EXPERTS)
    router = SigmoidRouter(config, f"{scope}.gate", count, bias=f"{scope}.gate.e_score_correction_bias")
    gating = CappedGating(fields.number("mlp_gate_softcap"), fields.number("mlp_up_softcap"))
    return Experts(config, scope, router, fields.count("moe_intermediate_size"), gating=gating)


def looped_decoder(config: ModelConfig) -> Decoder:
    section, span = config.fields.section("loop_config"), config.fields.count("n_layers_per_attn_res_block")

    def count(name: str, flat_name: str, least: int, most: int, *, in_spans: bool = False) -> int:
        """Published configs have a section for the loop, and transformers adds fields of its own."""
        fields, name = (section, name) if section.has(name) else (config.fields, flat_name)
        value = fields.count(name, least=least, most=most)
        if in_spans and value % span:
            fields.reject(name, f"a multiple of n_layers_per_attn_res_block ({span})")
        return value

    start = count("core_start", "loop_layer_index_start", 1, config.layer_count - 1, in_spans=True)
    stop = count("core_end", "loop_layer_index_end", start + 1, config.layer_count, in_spans=True)
    passes = count("num_passes", "loop_num_passes", 2, MAX_LAYERS // (stop - start))
    return decoder(
        config, Loop(range(start, stop), passes, count("gate_rank", "loop_gate_rank", 1, config.hidden_size))
    )


def respell(fields: ConfigFields) -> Config:
    """The vocabulary is the head's. The embedding has more rows, whose ids have no token."""
    fields.refuse("q_bias", "o_bias", "dense_mlp_idx")
    fields.choice("scoring_func", {"sigmoid": None}, "sigmoid")
    for name in ("use_value_norm_no_gamma", "attn_res_normalize_values", "use_gate_bias"):
        if not fields.switch(name, True):
            fields.reject(name, "true, since jaxinfer implements nothing else for this architecture")
    layers, rows = range(fields.count("num_hidden_layers", most=MAX_LAYERS)), fields.count("vocab_size")
    usual = [index for index in layers if (index + 1) % FULL_LAYER_PERIOD]
    sliding = fields.items("local_layer_ids") if fields.has("local_layer_ids") else usual
    return {ours: fields.values[theirs] for theirs, ours in ALIASES.items() if fields.has(theirs)} | {
        "layer_types": fields.items("layer_types") or [SLIDING if index in sliding else FULL for index in layers],
        "vocab_size": fields.count("unpadded_vocab_size", most=rows),
        "embedding_rows": rows,
        "routed_scaling_factor": fields.number("route_scale"),
        "tie_word_embeddings": False,
    }


ALIASES = {
    "sconv_kernel_size": "conv_kernel_size",
    "model_max_length": "max_position_embeddings",
    "intermediate_size": "moe_intermediate_size",
    "sliding_window": "sliding_window_size",
}
DEFAULTS = {
    "vocab_size": 201024,
    "unpadded_vocab_size": 200058,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "swa_num_key_value_heads": 8,
    "swa_head_dim": 128,
    "sliding_window_size": 1024,
    "d_rel": 16,
    "rel_extent": 1024,
    "log_scaling_alpha": 0.1,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-6,
    "conv_kernel_size": 4,
    "num_experts_per_tok": 8,
    "route_scale": 8.0,
    "qk_l2_clip_threshold": 512**0.5,
    "rel_l2_clip_threshold": 8.0,
    "n_layers_per_attn_res_block": 6,
    "mlp_gate_softcap": 4.0,
    "mlp_up_softcap": 25.0,
    "final_logit_softcapping": 30.0,
}
LOOP_DEFAULTS = {"loop_layer_index_start": 6, "loop_layer_index_end": 18, "loop_num_passes": 3, "loop_gate_rank": 64}

INKLING2 = Architecture(
    decoder,
    DEFAULTS | {"swa_num_attention_heads": 48, "log_scaling_n_floor": 128000},
    respell=respell,
    safetensors=SAFETENSORS,
    gguf=GGUF,
)
INKLING2_LOOP = Architecture(
    looped_decoder,
    DEFAULTS | LOOP_DEFAULTS | {"swa_num_attention_heads": 24, "log_scaling_n_floor": 8192},
    respell=respell,
    safetensors=SAFETENSORS,
    gguf=LOOP_GGUF,
)
