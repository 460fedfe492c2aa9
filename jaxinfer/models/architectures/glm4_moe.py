"""GLM-4.5 to 4.7: DeepSeek V3's experts and MTP head, with grouped-query attention that rotates half of each head."""

from functools import partial

from jaxinfer.formats.gguf.config import Config, decoder_config, has_attention_bias
from jaxinfer.formats.gguf.dialect import GgufDialect, Restored, split_qkv
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import FileTensor, Tensors
from jaxinfer.formats.safetensors.names import SafetensorsNames
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures import deepseek_v3
from jaxinfer.models.architectures.deepseek_v3_files import GGUF_NAMES, layers_config, restore_layers, with_mtp_renamed
from jaxinfer.models.architectures.llama import rms_norm
from jaxinfer.models.attention import Attention
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.rope import read_rope


def attention(config: ModelConfig, scope: str) -> Attention:
    normed = "qk" if config.fields.switch("use_qk_norm") else ""
    norms = [rms_norm(config, f"{scope}.{name}_norm", config.head_dim) for name in normed]
    return Attention(config, scope, read_rope(config), qkv_bias=config.fields.switch("attention_bias"), qk_norms=norms)


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    return {
        "model_type": "glm4_moe",
        "partial_rotary_factor": 1.0,
        **decoder_config(keys, tensors),
        **layers_config(keys, tensors),
        "attention_bias": has_attention_bias(tensors),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
    }


def restore(name: str, tensor: FileTensor, config: Config) -> Restored:
    return restore_layers(split_qkv(name, tensor, config), config)


GLM4_MOE = Architecture(
    partial(deepseek_v3.build, attention=attention),
    {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
    },
    accepts=("n_shared_experts",),
    safetensors=SafetensorsNames(restore=with_mtp_renamed),
    gguf=GgufDialect("glm4moe", gguf_config, GGUF_NAMES, restore),
    mtp=partial(deepseek_v3.build_mtp, attention=attention),
    optional_tensors=("mtp.",),
)
