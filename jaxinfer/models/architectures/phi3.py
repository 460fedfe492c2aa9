"""Phi-3: Llama with its projections fused into fewer tensors."""

from jaxinfer.models.architectures.llama import pre_norm_decoder
from jaxinfer.models.attention import Attention, qkv_axes
from jaxinfer.models.config import ConfigFields, ModelConfig, rope_section
from jaxinfer.models.decoder import Architecture, Decoder
from jaxinfer.models.feed_forward import GatedMLP, read_activation
from jaxinfer.models.rope import read_rope
from jaxinfer.models.weights import Axis, fused_matrices, matrix


def build(config: ModelConfig) -> Decoder:
    hidden, inner = Axis("hidden", config.hidden_size), Axis("inner", config.fields.count("intermediate_size"))
    parameters = rope_section(config.fields)
    if parameters.has("long_factor"):  # Early configs call LongRoPE "yarn".
        parameters = ConfigFields({**parameters.values, "rope_type": "longrope"}, parameters.prefix)
    rope = read_rope(config, parameters=parameters)

    def attention(scope: str, _: int) -> Attention:
        qkv = fused_matrices(f"{scope}.qkv_proj", qkv_axes(config), hidden)
        return Attention(config, scope, rope, qkv=qkv, window=config.sliding_window)

    def mlp(scope: str, _: int) -> GatedMLP:
        gate_up = fused_matrices(f"{scope}.gate_up_proj", [inner, inner], hidden)
        return GatedMLP(gate_up, matrix(f"{scope}.down_proj", hidden, inner), read_activation(config))

    return pre_norm_decoder(config, attention, mlp)


PHI3 = Architecture(build, {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5})
