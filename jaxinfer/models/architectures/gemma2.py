"""Gemma 2: Gemma 3's layers with one RoPE, a window in every other one, and capped scores in place of norms."""

from jaxinfer.formats.gguf.config import Config, decoder_config
from jaxinfer.formats.gguf.dialect import GgufDialect
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import Tensors
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.gemma3 import GEMMA3, GGUF_NAMES, gemma_decoder, restore
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.rope import read_rope

LAYERS_OF_27B = 46
DEFAULTS = {
    **GEMMA3.defaults,
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "sliding_window_pattern": 2,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def build(config: ModelConfig) -> Decoder:
    rope = read_rope(config)
    return gemma_decoder(config, rope, rope, qk_norms=False)


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    config = decoder_config(keys, tensors)
    # The file does not hold the attention scale. Only the 27B model's is not its head size.
    is_27b = config["num_hidden_layers"] == LAYERS_OF_27B
    return config | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "sliding_window": keys.integer("attention.sliding_window", 4096),
        **{name: keys.number(name, DEFAULTS[name]) for name in ("attn_logit_softcapping", "final_logit_softcapping")},
    }


GEMMA2 = Architecture(
    build,
    DEFAULTS,
    accepts=("attn_logit_softcapping",),
    gguf=GgufDialect("gemma2", gguf_config, GGUF_NAMES, restore),
    overflows_float16=True,
)
