"""Nemotron-H, which Nemotron Nano 2 and Nemotron 3 are too: a layer is Mamba2, attention, an MLP or experts, alone."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from jaxinfer.formats.gguf.config import Config, expert_config, unrotated_config, without_absent_layers
from jaxinfer.formats.gguf.dialect import MTP_NAMES, GgufDialect, Restored, split_qkv, with_mtp_names
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import FileTensor, Tensors
from jaxinfer.formats.safetensors.names import FUSED_EXPERTS, RENAMES, SafetensorsNames
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.attention import Attention
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import AttentionBlock, Embedding, FeedForwardBlock, Head
from jaxinfer.models.config import MAX_EXPERTS, ConfigFields, ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import Experts, SigmoidRouter, UngatedMLP, read_activation
from jaxinfer.models.layers import Norm, norm_scale
from jaxinfer.models.mamba import Mamba2
from jaxinfer.models.mtp import mtp_decoder
from jaxinfer.models.weights import Axis, Heads, matrix

LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
"""How `hybrid_override_pattern` spells each kind of layer."""
EMBEDDING = "model.embeddings"


def norm(config: ModelConfig, scope: str) -> Norm:
    return Norm(norm_scale(scope, config.hidden_size), config.fields.number("layer_norm_epsilon"))


def layer(config: ModelConfig, layer_scope: str, letter: str) -> list[Block]:
    scope, before = f"{layer_scope}.mixer", norm(config, f"{layer_scope}.norm")
    if letter == "-":
        return [FeedForwardBlock(before, mlp(config, scope, "intermediate_size"))]
    if letter == "E":
        shared = mlp(config, f"{scope}.shared_experts", "moe_shared_expert_intermediate_size")
        return [FeedForwardBlock(before, shared, parallel=True), FeedForwardBlock(None, experts(config, scope))]
    return [AttentionBlock(before, mamba(config, scope) if letter == "M" else Attention(config, scope, None))]


def build(config: ModelConfig) -> Decoder:
    pattern = config.fields.values["hybrid_override_pattern"]
    return Decoder(
        Embedding(config, scope=EMBEDDING),
        [layer(config, f"model.layers.{index}", letter) for index, letter in enumerate(pattern)],
        Head(config, norm(config, "model.norm_f"), embedding_scope=EMBEDDING),
    )


def build_mtp(config: ModelConfig) -> Decoder:
    """Its last norm is RMSNorm, as in vLLM and SGLang. llama.cpp subtracts the mean there."""
    fields, expected = config.fields, "attention and then experts, which is the only MTP head that jaxinfer implements"
    if fields.has("mtp_hybrid_override_pattern") and fields.values["mtp_hybrid_override_pattern"] != "*E":
        fields.reject("mtp_hybrid_override_pattern", expected)
    if [LETTERS.get(str(kind)) for kind in fields.items("mtp_layers_block_type")] not in ([], ["*", "E"]):
        fields.reject("mtp_layers_block_type", expected)
    blocks = [*layer(config, "mtp.layers.0", "*"), *layer(config, "mtp.layers.1", "E")]
    return mtp_decoder(config, blocks, partial(norm, config), embedding_scope=EMBEDDING)


def mamba(config: ModelConfig, scope: str) -> Mamba2:
    fields = config.fields
    heads = Heads(fields.count("mamba_num_heads"), fields.count("n_groups"), fields.count("mamba_head_dim"))
    if heads.count % heads.kv_count:
        fields.reject("n_groups", f"a divisor of mamba_num_heads ({heads.count})")
    return Mamba2(
        scope,
        Axis("hidden", config.hidden_size),
        heads,
        state_size=fields.count("ssm_state_size"),
        convolution_width=fields.count("conv_kernel", least=2),
        epsilon=fields.number("layer_norm_epsilon"),
        activation=read_activation(config, "mamba_hidden_act"),
        bias=fields.switch("use_bias"),
        convolution_bias=fields.switch("use_conv_bias"),
        step_limits=step_limits(fields),
    )


def step_limits(fields: ConfigFields) -> tuple[float, float]:
    """JSON has no infinity, and transformers 5 writes an object for it."""
    listed = fields.items("time_step_limit") or [0.0, math.inf]
    limits = [math.inf if limit == {"__float__": "Infinity"} else limit for limit in listed]
    if len(limits) != 2 or not all(isinstance(each, int | float) for each in limits) or not 0 <= limits[0] <= limits[1]:
        fields.reject("time_step_limit", "the least and the greatest step")
    return limits[0], limits[1]


def mlp(config: ModelConfig, scope: str, size_field: str) -> UngatedMLP:
    hidden, inner = Axis("hidden", config.hidden_size), Axis("inner", config.fields.count(size_field))
    up, down = matrix(f"{scope}.up_proj", inner, hidden), matrix(f"{scope}.down_proj", hidden, inner)
    return UngatedMLP(up, down, read_activation(config, "mlp_hidden_act"), bias=config.fields.switch("mlp_bias"))


def experts(config: ModelConfig, scope: str) -> Experts:
    fields, latent = config.fields, None
    if fields.count("n_shared_experts", 1, least=0) != 1:
        fields.reject("n_shared_experts", "1")
    if fields.has("moe_latent_size"):
        if fields.switch("mlp_bias"):
            fields.reject("mlp_bias", "false with a moe_latent_size, since jaxinfer does not implement both at once")
        wide, narrow = Axis("hidden", config.hidden_size), Axis("hidden", fields.count("moe_latent_size"))
        latent = matrix(f"{scope}.fc1_latent_proj", narrow, wide), matrix(f"{scope}.fc2_latent_proj", wide, narrow)
    count, size = fields.count("n_routed_experts", most=MAX_EXPERTS), fields.count("moe_intermediate_size")
    router = SigmoidRouter(config, f"{scope}.gate", count, bias=f"{scope}.gate.e_score_correction_bias")
    return Experts(config, scope, router, size, gated=False, activation_field="mlp_hidden_act", latent=latent)


OLD_FIELDS = {
    "attention_head_dim": "head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def respell(fields: ConfigFields) -> Config:
    """transformers 5 lists the layers' kinds and does not count them."""
    fields.refuse("attention_bias", "block_configs", "sliding_window")
    if kinds := fields.items("layers_block_type"):
        if not all(str(kind) in LETTERS for kind in kinds):
            fields.reject("layers_block_type", f"a list of {', '.join(LETTERS)}")
        pattern = "".join(LETTERS[kind] for kind in kinds)
    else:
        pattern = fields.values.get("hybrid_override_pattern", "")
        if not isinstance(pattern, str) or not pattern or set(pattern) - set(LETTERS.values()):
            fields.reject("hybrid_override_pattern", "a string of M, *, - and E, with one for each layer")
    renamed = {new: fields.values[old] for old, new in OLD_FIELDS.items() if fields.has(old)}
    return renamed | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    keys = without_absent_layers(keys, "attention.head_count_kv", "feed_forward_length")
    config, ssm = unrotated_config(keys, tensors), keys.under("ssm")
    layers = config["num_hidden_layers"] - keys.integer("nextn_predict_layers", 0, most=config["num_hidden_layers"] - 1)
    telltales = {"ssm_in": "M", "ffn_gate_inp": "E", "ffn_up": "-"}
    pattern = "".join(
        next((letter for name, letter in telltales.items() if f"blk.{layer}.{name}.weight" in tensors), "*")
        for layer in range(layers)
    )
    heads = ssm.integer("time_step_rank", least=1)
    config |= {
        "model_type": "nemotron_h",
        "num_hidden_layers": layers,
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": config.pop("rms_norm_eps", None) or keys.number("attention.layer_norm_epsilon"),
        "mamba_num_heads": heads,
        "mamba_head_dim": ssm.integer("inner_size", least=heads) // heads,
        "n_groups": ssm.integer("group_count", least=1),
        "ssm_state_size": ssm.integer("state_size", least=1),
        "conv_kernel": ssm.integer("conv_kernel", least=2),
        "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
        "use_bias": any(name.endswith("ssm_in.bias") for name in tensors),
        "mlp_bias": any(name.endswith(("ffn_up.bias", "ffn_up_shexp.bias")) for name in tensors),
    }
    if "E" not in pattern:
        return config
    groups = keys.integer("expert_group_count", 1) or 1
    return config | {
        **expert_config(keys, "n_routed_experts"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length", least=1),
        "moe_shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length", least=1),
        "moe_latent_size": keys.integer("moe_latent_size", 0) or None,
        "norm_topk_prob": keys.switch("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "n_group": groups,
        "topk_group": keys.integer("expert_group_used_count", groups) or groups,
    }


def restore(name: str, tensor: FileTensor, config: Config) -> Restored:
    """The converter reorders the rows of queries and keys alike. With no RoPE, that needs no undoing."""
    if name.startswith(head := f"blk.{config['num_hidden_layers']}."):
        parts = split_qkv(name, tensor, config).items()
        return {name_in_mtp_head(part.removeprefix(head)): piece for part, piece in parts}
    if name.endswith("ssm_conv1d.weight"):
        return {name: replace(tensor, shape=(*tensor.shape[:-1], 1, tensor.shape[-1]))}
    if name.endswith(("ssm_a", "ssm_d", "ssm_norm.weight")):
        flat = replace(tensor, shape=(math.prod(tensor.shape),))
        return {name: flat.mapped(lambda rates: np.log(-rates)) if name.endswith("ssm_a") else flat}
    return split_qkv(name, tensor, config)


def name_in_mtp_head(name: str) -> str:
    """The converter makes one block of the head's two layers."""
    is_second = name.startswith(("ffn_", "exp_probs_b", "post_attention_norm"))
    return f"mtp.{int(is_second)}.{name.replace('post_attention_norm', 'attn_norm')}"


MIXER_NAMES = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_output": "o_proj",
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
    "ffn_gate_inp": "gate",
    "exp_probs_b.bias": "gate.e_score_correction_bias",
    "ffn_up_exps": "experts.{}.up_proj",
    "ffn_down_exps": "experts.{}.down_proj",
    "ffn_up_shexp": "shared_experts.up_proj",
    "ffn_down_shexp": "shared_experts.down_proj",
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
}
GGUF_NAMES = {
    "token_embd": EMBEDDING,
    "output_norm": "model.norm_f",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.norm",
} | {"blk.{}." + theirs: "model.layers.{}.mixer." + ours for theirs, ours in MIXER_NAMES.items()}
OWN_RENAMES = {
    r"^model\.backbone\.": "model.",
    r"^model\.mtp\.": "mtp.",
    r"^mtp\.layers\.1\.final_layernorm\.": "mtp.norm.",
} | {rf"^mtp\.layers\.0\.{theirs}\.": f"{ours}." for theirs, ours in MTP_NAMES.items()}

NEMOTRON_H = Architecture(
    build,
    {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "num_experts_per_tok": 2,
    },
    respell=respell,
    accepts=("n_shared_experts",),
    safetensors=SafetensorsNames(
        RENAMES | OWN_RENAMES,
        fused_experts=FUSED_EXPERTS | {".experts.up_proj": (".experts.{}.up_proj.weight",)},
    ),
    gguf=GgufDialect("nemotron_h", gguf_config, with_mtp_names(GGUF_NAMES), restore, other_names=("nemotron_h_moe",)),
    mtp=build_mtp,
    optional_tensors=("mtp.",),
)
