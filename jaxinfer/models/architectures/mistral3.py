"""Mistral 3's text half: Mistral Small 3, or Ministral 3, whose queries grow with their position."""

from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxinfer.formats.gguf.config import Config, decoder_config
from jaxinfer.formats.gguf.dialect import GgufDialect, split_qkv
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import Tensors
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.llama import pre_norm_decoder
from jaxinfer.models.architectures.mistral import MISTRAL
from jaxinfer.models.attention import Attention
from jaxinfer.models.config import ConfigFields, ModelConfig, rope_section
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import gated_mlp
from jaxinfer.models.rope import read_rope

GROWTH = "llama_4_scaling_beta"
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0, ORIGINAL: 16384, GROWTH: 0.1}


@dataclass(frozen=True)
class QueryGrowth:
    """Queries grow with the logarithm of how many original contexts lie before them, as in Llama 4."""

    strength: float
    original_tokens: int

    def __call__(self, positions: Int[Array, " tokens"]) -> Float[Array, " tokens"]:
        return 1 + self.strength * jnp.log1p((positions // self.original_tokens).astype(jnp.float32))


def build(config: ModelConfig) -> Decoder:
    rope, parameters = read_rope(config), rope_section(config.fields)
    growth = (
        QueryGrowth(parameters.number(GROWTH), parameters.count(ORIGINAL)) if parameters.values.get(GROWTH) else None
    )

    def attention(scope: str, layer: int) -> Attention:
        window = config.sliding_window if config.is_sliding(layer, True) else None
        return Attention(config, scope, rope, window=window, query_scale=growth)

    return pre_norm_decoder(config, attention, lambda scope, _: gated_mlp(config, scope))


def default_rope(fields: ConfigFields) -> Config:
    return {} if rope_section(fields).values else {"rope_parameters": YARN | {"rope_theta": 1e6}}


def defaults_of_the_text_half(fields: ConfigFields) -> Config:
    """Its own `model_type` gave way to the wrapper's, but only Ministral 3 has a growth."""
    own = MINISTRAL3 if rope_section(fields).has(GROWTH) else MISTRAL
    return {name: value for name, value in own.defaults.items() if name not in fields.values}


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    gain_key = "rope.scaling.yarn_log_multiplier"
    config = decoder_config(keys.without(gain_key), tensors)
    rope = config["rope_scaling"] or {"rope_type": "default"}
    if divisor := keys.number(gain_key, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": divisor}
    if strength := keys.number("attention.temperature_scale", 0.0):
        original = keys.integer("rope.scaling.original_context_length", config["max_position_embeddings"], least=1)
        rope |= {GROWTH: strength, ORIGINAL: original}
    return config | {"model_type": "ministral3", "rope_scaling": rope}


MINISTRAL3 = Architecture(
    build,
    {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5},
    default_rope,
    gguf=GgufDialect("mistral3", gguf_config, restore=partial(split_qkv, paired_rotary_rows=True)),
)
MISTRAL3 = Architecture(build, {"tie_word_embeddings": True}, defaults_of_the_text_half)
