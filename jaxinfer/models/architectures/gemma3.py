"""Gemma 3's text model: norms on both sides of each half, and mostly windowed layers with a RoPE of their own."""

from jaxinfer.formats.gguf.config import Config, decoder_config
from jaxinfer.formats.gguf.dialect import NAMES, GgufDialect, Restored, split_qkv
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import FileTensor, Tensors
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.attention import Attention
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import AttentionBlock, Embedding, FeedForwardBlock, Head
from jaxinfer.models.config import ConfigFields, ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import gated_mlp
from jaxinfer.models.layers import Norm, norm_scale
from jaxinfer.models.rope import Rope, read_rope
from jaxinfer.models.synonyms import is_by_layer_kind
from jaxinfer.models.vision.siglip import GEMMA3_TOWER

LAYERS_OF_27B = 62


def build(config: ModelConfig) -> Decoder:
    fields, by_kind = config.fields, config.fields.section("rope_parameters")
    stated = by_kind.section("full_attention") if is_by_layer_kind(by_kind.values) else by_kind
    full = {**stated.values, **fields.section("rope_scaling").values}
    global_rope = read_rope(config, parameters=ConfigFields(full, "rope_scaling."))
    local_rope = read_rope(config, parameters=by_kind.section("sliding_attention"), base_field="rope_local_base_freq")
    return gemma_decoder(config, global_rope, local_rope, qk_norms=True)


def gemma_decoder(config: ModelConfig, global_rope: Rope, local_rope: Rope, *, qk_norms: bool) -> Decoder:
    fields = config.fields
    bias, scale = fields.switch("attention_bias"), fields.number("query_pre_attn_scalar", 256) ** -0.5

    def norm(scope: str, width: int = config.hidden_size) -> Norm:
        return Norm(norm_scale(scope, width), fields.number("rms_norm_eps", 1e-6), scale_offset=1.0)

    def layer(index: int) -> list[Block]:
        scope = f"model.layers.{index}"
        is_local = config.is_sliding(index, (index + 1) % fields.count("sliding_window_pattern", 6) != 0)
        attention = Attention(
            config,
            f"{scope}.self_attn",
            local_rope if is_local else global_rope,
            qkv_bias=bias,
            output_bias=bias,
            qk_norms=[norm(f"{scope}.self_attn.{name}_norm", config.head_dim) for name in "qk" if qk_norms],
            scale=scale,
            window=config.sliding_window if is_local else None,
            soft_cap=fields.optional_number("attn_logit_softcapping"),
            sees_whole_images=True,
        )
        mlp = gated_mlp(config, f"{scope}.mlp", activation_field="hidden_activation")
        before_attention, after_attention, before_mlp, after_mlp = (
            norm(f"{scope}.{name}_layernorm")
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        return [
            AttentionBlock(before_attention, attention, output_norm=after_attention),
            FeedForwardBlock(before_mlp, mlp, output_norm=after_mlp),
        ]

    return Decoder(
        Embedding(config, scale=config.hidden_size**0.5),
        [layer(index) for index in range(config.layer_count)],
        Head(config, norm("model.norm"), soft_cap=fields.optional_number("final_logit_softcapping")),
    )


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    config = decoder_config(keys, tensors)
    layers, window = config["num_hidden_layers"], keys.integer("attention.sliding_window", 0)
    if keys.is_list("attention.sliding_window_pattern"):
        windowed = keys.numbers("attention.sliding_window_pattern").tolist()
    else:
        period = keys.integer("attention.sliding_window_pattern", 6, least=1)
        windowed = [(layer + 1) % period != 0 for layer in range(layers)]
    # The file does not hold the attention scale. Only the 27B model's is not its head size.
    width_per_head = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "model_type": "gemma3_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": width_per_head if layers == LAYERS_OF_27B else config["head_dim"],
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in windowed],
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
    }


def restore(name: str, tensor: FileTensor, config: Config) -> Restored:
    """The converter adds one to every norm."""
    if name.endswith("_norm.weight"):
        return {name: tensor.mapped(lambda values: values - 1)}
    return split_qkv(name, tensor, config)


GGUF_NAMES = NAMES | {
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}

# A multimodal checkpoint's text_config holds only what differs from these.
GEMMA3 = Architecture(
    build,
    {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    gguf=GgufDialect("gemma3", gguf_config, GGUF_NAMES, restore),
    towers=(GEMMA3_TOWER,),
    overflows_float16=True,
)
