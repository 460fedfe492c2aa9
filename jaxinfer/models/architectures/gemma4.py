"""Gemma 4's text model. Its full layers have wider heads than its windowed ones, and it comes in three forms.

The plain one has an MLP in each layer, and another has experts beside that MLP. The E sizes give each layer an
embedding of its own, and their last layers read the caches of earlier ones.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures.gemma4_files import GGUF, SAFETENSORS, TABLE
from jaxinfer.models.architectures.llama import rms_norm
from jaxinfer.models.attention import Attention
from jaxinfer.models.batch import Batch
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import AttentionBlock, Embedding, Head
from jaxinfer.models.config import MAX_EXPERTS, MAX_LAYERS, ConfigFields, ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import ACTIVATIONS, Experts, Router, gated_mlp, read_activation
from jaxinfer.models.layer_embeddings import LayerEmbeddings
from jaxinfer.models.layers import Expand, Norm, parameter, unit_rms
from jaxinfer.models.rope import read_rope
from jaxinfer.models.tables import Table
from jaxinfer.models.vision.gemma4 import GEMMA4_EMBEDDER, GEMMA4_TOWER
from jaxinfer.models.weights import Axis, Heads, Vector, matrix
from jaxinfer.ops.sharded import Rows

ACTIVATION = "hidden_activation"
FULL_LAYER_PERIOD = 6


class Streams(NamedTuple):
    residual: Float[Array, "tokens hidden"]
    normed: None = None
    beside_experts: Float[Array, "tokens hidden"] | None = None
    """What the MLP gave, until the experts' result joins it."""
    embeddings: Float[Array, "tokens layers width"] | None = None
    layer: Int[Array, " tokens"] | None = None
    """Which of `embeddings` is next. As data, it lets equal layers share a program."""


def embedding_width(config: ModelConfig) -> int:
    """Of each layer's own embedding; 0 if there is none."""
    return config.fields.count("hidden_size_per_layer_input", 0, least=0)


class StreamsEmbedding(Embedding):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, scale=config.hidden_size**0.5)
        self.hidden_width += config.layer_count * embedding_width(config)
        self.hidden_width += config.hidden_size * config.fields.switch("enable_moe_block")

    def __call__(self, hidden: None, state: None, batch: Batch) -> tuple[Streams, None]:
        return Streams(self.look_up(batch)), None


class AddEmbedding(nnx.Module):
    """An MLP in which the layer's own embedding stands for the up projection."""

    def __init__(self, config: ModelConfig, scope: str) -> None:
        hidden, inner = Axis("hidden", config.hidden_size), Axis("whole", embedding_width(config))
        self.gate = Expand([matrix(f"{scope}.per_layer_input_gate", inner, hidden)])
        self.down = Expand([matrix(f"{scope}.per_layer_projection", hidden, inner)])
        self.norm = rms_norm(config, f"{scope}.post_per_layer_input_norm")
        self.activation = read_activation(config, ACTIVATION)

    def __call__(self, hidden: Streams, rows: Rows) -> Streams:
        x, embeddings, layer = hidden.residual, hidden.embeddings, hidden.layer
        assert embeddings is not None and layer is not None
        own = jax.lax.dynamic_index_in_dim(embeddings, layer[0], axis=1, keepdims=False)
        gated = ACTIVATIONS[self.activation](self.gate(x, rows, jnp.float32)[0]) * own
        return hidden._replace(residual=x + self.norm(self.down(gated.astype(x.dtype), rows)[0]), layer=layer + 1)


class LayerEnd(nnx.Module):
    """Adds the feed-forward's update and the layer's embedding, and then scales the whole residual."""

    def __init__(self, config: ModelConfig, scope: str) -> None:
        self.norm = rms_norm(config, f"{scope}.post_feedforward_layernorm")
        self.add_embedding = AddEmbedding(config, scope) if embedding_width(config) else None
        self.scalar = parameter(Vector(f"{scope}.layer_scalar", Axis("whole", 1)))

    def __call__(self, hidden: Streams, update: Float[Array, "tokens hidden"], rows: Rows) -> Streams:
        hidden = hidden._replace(residual=hidden.residual + self.norm(update), beside_experts=None)
        if self.add_embedding is not None:
            hidden = self.add_embedding(hidden, rows)
        return hidden._replace(residual=(hidden.residual * self.scalar.get_value()).astype(update.dtype))


class MlpBlock(Block):
    """With no `end`, it leaves its result for the experts' block."""

    kind = "mlp"

    def __init__(self, config: ModelConfig, scope: str, inner_size: int, end: LayerEnd | None) -> None:
        self.norm, self.end = rms_norm(config, f"{scope}.pre_feedforward_layernorm"), end
        self.mlp = gated_mlp(config, f"{scope}.mlp", activation_field=ACTIVATION, inner_size=inner_size)

    def __call__(self, hidden: Streams, state: None, batch: Batch) -> tuple[Streams, None]:
        update = self.mlp(self.norm(hidden.residual), batch.live_rows)
        if self.end is None:
            return hidden._replace(beside_experts=update), None
        return self.end(hidden, update, batch.live_rows), None


class ScaledRouter(Router):
    """It has a norm of its own, and a scale for each expert's share."""

    def __init__(self, config: ModelConfig, scope: str) -> None:
        experts = config.fields.count("num_experts", most=MAX_EXPERTS)
        super().__init__(config, f"{scope}.proj", experts, renormalize=True)
        scale = Vector(f"{scope}.scale", Axis("whole", config.hidden_size))
        self.norm = Norm(scale, config.fields.number("rms_norm_eps", 1e-6))
        self.expert_scales = parameter(Vector(f"{scope}.per_expert_scale", Axis("whole", experts)))

    def __call__(
        self, x: Float[Array, "tokens hidden"], rows: Rows
    ) -> tuple[Float[Array, "tokens chosen"], Int[Array, "tokens chosen"]]:
        normed = self.norm(x.astype(jnp.float32)) * x.shape[1] ** -0.5
        shares, picks = super().__call__(normed.astype(x.dtype), rows)
        return shares * self.expert_scales.get_value()[picks], picks


class ExpertsBlock(Block):
    kind = "experts"

    def __init__(self, config: ModelConfig, scope: str, end: LayerEnd) -> None:
        inner_size, router = config.fields.count("moe_intermediate_size"), ScaledRouter(config, f"{scope}.router")
        self.experts, self.end = Experts(config, scope, router, inner_size, activation_field=ACTIVATION), end
        self.norm = rms_norm(config, f"{scope}.pre_feedforward_layernorm_2")
        self.mlp_norm = rms_norm(config, f"{scope}.post_feedforward_layernorm_1")
        self.output_norm = rms_norm(config, f"{scope}.post_feedforward_layernorm_2")

    def __call__(self, hidden: Streams, state: None, batch: Batch) -> tuple[Streams, None]:
        assert hidden.beside_experts is not None
        routed = self.experts(self.norm(hidden.residual), batch.live_rows, routed_by=hidden.residual)
        return self.end(hidden, self.mlp_norm(hidden.beside_experts) + self.output_norm(routed), batch.live_rows), None

    def rows_per_expert(self, hidden: Streams, batch: Batch) -> Int[Array, " experts"]:
        return self.experts.route(hidden.residual, batch.live_rows).rows_per_expert


class NormedValues(nnx.Module):
    """Attention's projections, with a weightless norm on the values. If none gives values, the keys' does."""

    def __init__(self, projections: Expand, head_size: int, epsilon: float) -> None:
        self.projections, self.head_size, self.epsilon = projections, head_size, epsilon

    def __call__(self, x: Float[Array, "tokens hidden"], rows: Rows) -> list[Array]:
        vectors = self.projections(x, rows)
        values = unit_rms(vectors[-1].reshape(len(x), -1, self.head_size), self.epsilon)
        return [*vectors[:2], values.reshape(len(x), -1).astype(x.dtype)]


def layer_heads(config: ModelConfig, index: int) -> Heads:
    own = config.fields.section("per_layer_config").section(str(index))
    for name in own.values.keys() - {"head_dim", "num_key_value_heads"}:
        own.reject(name, "unset, since only head_dim and num_key_value_heads may differ by layer")
    kv_heads = own.count("num_key_value_heads", config.kv_heads)
    if config.heads % kv_heads:
        own.reject("num_key_value_heads", f"a divisor of num_attention_heads ({config.heads})")
    return Heads(config.heads, kv_heads, own.count("head_dim", config.head_dim))


def attention(config: ModelConfig, index: int, is_local: bool, reads: Attention | None) -> Attention:
    fields, scope, heads = config.fields, f"model.layers.{index}.self_attn", layer_heads(config, index)
    if reads and reads.heads != heads:
        fields.reject("per_layer_config", "the same for layers that share a cache")
    letters = "q" if reads else "qk" if fields.switch("attention_k_eq_v") and not is_local else "qkv"
    hidden, bias = Axis("hidden", config.hidden_size), fields.switch("attention_bias")
    matrices = [matrix(f"{scope}.q_proj", heads.queries(), hidden)]
    matrices += [matrix(f"{scope}.{letter}_proj", heads.keys(), hidden, "key_value") for letter in letters[1:]]
    fields.refuse("rope_scaling")
    rope = fields.section("rope_parameters").section("sliding_attention" if is_local else "full_attention")
    if not rope.values:
        fields.reject("rope_parameters", "an object with a section for each kind of layer")
    block: Any = Attention(
        config,
        scope,
        read_rope(config, parameters=rope, head_dim=heads.size),
        heads=heads,
        qkv=matrices,
        qkv_bias=bias,
        output_bias=bias,
        qk_norms=[rms_norm(config, f"{scope}.{letter}_norm", heads.size) for letter in letters[:2]],
        scale=1.0,
        window=config.sliding_window if is_local else None,
        reads=reads,
        sees_whole_images=is_local,
    )
    if not reads:
        block.qkv = NormedValues(block.qkv, heads.size, fields.number("rms_norm_eps", 1e-6))
    return block


def build(config: ModelConfig) -> Decoder:
    fields = config.fields
    if fields.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        fields.reject("use_bidirectional_attention", "unset or 'vision', since text is generated causally")
    first_reader = config.layer_count - fields.count("num_kv_shared_layers", 0, least=0, most=config.layer_count - 1)
    last_owners: dict[bool, Attention] = {}

    def layer(index: int) -> list[Block]:
        scope, is_local, is_reader = f"model.layers.{index}", config.is_sliding(index, False), index >= first_reader
        if is_reader and is_local not in last_owners:
            fields.reject("num_kv_shared_layers", "so few that a layer of each type keeps a cache")
        mixer = attention(config, index, is_local, last_owners[is_local] if is_reader else None)
        if not is_reader:
            last_owners[is_local] = mixer
        before, after = (rms_norm(config, f"{scope}.{name}_layernorm") for name in ("input", "post_attention"))
        first_half, end = AttentionBlock(before, mixer, output_norm=after), LayerEnd(config, scope)
        inner_size = fields.count("intermediate_size") * (
            2 if is_reader and fields.switch("use_double_wide_mlp") else 1
        )
        if fields.switch("enable_moe_block"):
            return [first_half, MlpBlock(config, scope, inner_size, None), ExpertsBlock(config, scope, end)]
        return [first_half, MlpBlock(config, scope, inner_size, end)]

    layers = [layer(index) for index in range(config.layer_count)]
    if width := embedding_width(config):
        table = Table(
            (TABLE,), fields.count("vocab_size_per_layer_input", least=config.vocab_size), len(layers) * width
        )
        norm = rms_norm(config, "model.per_layer_projection_norm", width)
        layers[0].insert(0, LayerEmbeddings(config, table, "model.per_layer_model_projection", norm))
    soft_cap = fields.optional_number("final_logit_softcapping")
    return Decoder(StreamsEmbedding(config), layers, Head(config, rms_norm(config, "model.norm"), soft_cap=soft_cap))


def respell(fields: ConfigFields) -> dict[str, Any]:
    """As in transformers, the last layer is always a full one. Older configs give the full layers' heads apart."""
    count = fields.count("num_hidden_layers", most=MAX_LAYERS)
    usual = ["sliding_attention" if (index + 1) % FULL_LAYER_PERIOD else "full_attention" for index in range(count)]
    kinds = [*(fields.items("layer_types") or usual)[:-1], "full_attention"]
    if "per_layer_config" in fields.values:
        by_layer = {key.lstrip("0") or "0": own for key, own in fields.section("per_layer_config").values.items()}
    else:
        full = {"head_dim": fields.count("global_head_dim", 512)}
        if fields.switch("attention_k_eq_v") and fields.has("num_global_key_value_heads"):
            full["num_key_value_heads"] = fields.count("num_global_key_value_heads")
        by_layer = {str(index): full for index, kind in enumerate(kinds) if kind == "full_attention"}
    return {
        "layer_types": kinds,
        "per_layer_config": by_layer,
        "rope_parameters": fields.values.get("rope_parameters") or USUAL_ROPES,
        "num_experts_per_tok": fields.count("top_k_experts") if fields.switch("enable_moe_block") else None,
    }


USUAL_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
GEMMA4 = Architecture(
    build,
    {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        ACTIVATION: "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
    },
    respell,
    accepts=("per_layer_config", "use_bidirectional_attention"),
    safetensors=SAFETENSORS,
    gguf=GGUF,
    towers=(GEMMA4_TOWER, GEMMA4_EMBEDDER),
    overflows_float16=True,
)
# Its text half is the plain form.
GEMMA4_UNIFIED = replace(
    GEMMA4,
    towers=(GEMMA4_EMBEDDER,),
    defaults={
        **GEMMA4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
)
