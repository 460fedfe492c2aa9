"""SmolLM3: Llama without RoPE in some layers."""

from functools import partial

from jaxinfer.formats.gguf.config import Config, decoder_config, has_attention_bias
from jaxinfer.formats.gguf.dialect import GgufDialect, split_qkv
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import Tensors
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.llama import pre_norm_decoder
from jaxinfer.models.attention import Attention
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import gated_mlp
from jaxinfer.models.rope import read_rope


def has_rope(config: ModelConfig, layer: int) -> bool:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE."""
    if not config.fields.has("no_rope_layers"):
        return (layer + 1) % config.fields.count("no_rope_layer_interval", 4) != 0
    flags = config.fields.items("no_rope_layers")
    if len(flags) < config.layer_count or flags[layer] not in (0, 1):
        config.fields.reject("no_rope_layers", f"a list with a 0 or a 1 for each of the {config.layer_count} layers")
    return bool(flags[layer])


def build(config: ModelConfig) -> Decoder:
    fields, rope = config.fields, read_rope(config)
    bias = fields.switch("attention_bias")

    def attention(scope: str, layer: int) -> Attention:
        rotates = has_rope(config, layer)
        slides = config.is_sliding(layer, fields.switch("use_sliding_window") and not rotates)
        window = config.sliding_window if slides else None
        return Attention(config, scope, rope if rotates else None, qkv_bias=bias, output_bias=bias, window=window)

    return pre_norm_decoder(
        config, attention, lambda scope, _: gated_mlp(config, scope, bias=fields.switch("mlp_bias"))
    )


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    """Older files do not say which layers have RoPE, and get the default."""
    pattern = keys.numbers("attention.rope_pattern", None)
    return decoder_config(keys.without("attention.rope_pattern"), tensors) | {
        "model_type": "smollm3",
        "no_rope_layers": None if pattern is None else pattern.astype(int).tolist(),
        "attention_bias": has_attention_bias(tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


SMOLLM3 = Architecture(
    build,
    {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
    accepts=("no_rope_layers",),
    gguf=GgufDialect("smollm3", gguf_config, restore=partial(split_qkv, paired_rotary_rows=True)),
    context_extension="YaRN",
)
