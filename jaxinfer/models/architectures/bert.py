"""BERT and XLM-RoBERTa: encoders with learned positions, and a LayerNorm after each half of a layer.

With each token's id come two inputs: its type, and its share in the text's vector.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.gguf.config import Config, model_config, pooling_config
from jaxinfer.formats.gguf.dialect import GgufDialect, Restored
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import FileTensor, Tensors
from jaxinfer.formats.safetensors.names import SafetensorsNames
from jaxinfer.formats.sentence_transformers import POOLING
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.batch import Batch
from jaxinfer.models.block import Block
from jaxinfer.models.blocks import Embedding, Hidden
from jaxinfer.models.config import ConfigFields, ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import UngatedMLP, read_activation
from jaxinfer.models.layers import Contract, Expand, LayerNorm, parameter
from jaxinfer.models.pooling import PoolingHead, classifier, read_pooling
from jaxinfer.models.weights import Axis, Vector, matrix
from jaxinfer.models.whole_texts import TextAttention, TextPool


class _LayerNorm(nnx.Module):
    def __init__(self, config: ModelConfig, scope: str) -> None:
        self.norm = LayerNorm(f"{scope}.LayerNorm", config.hidden_size, config.fields.number("layer_norm_eps"))

    def __call__(self, residual: Float[Array, "tokens hidden"], update: Array) -> Hidden:
        return Hidden(self.norm(residual.astype(jnp.float32) + update).astype(residual.dtype))


class _Positions(Block):
    kind = "mlp"
    input_width = 2

    def __init__(self, config: ModelConfig) -> None:
        def table(name: str, rows: int) -> Any:
            shape = rows, config.hidden_size
            return parameter(Vector(f"embeddings.{name}_embeddings.weight", Axis("whole", rows * shape[1]), shape))

        self.first_position = config.fields.count("first_position", least=0)
        self.positions = table("position", self.first_position + config.max_position_embeddings)
        self.types = table("token_type", config.fields.count("type_vocab_size"))
        self.norm = _LayerNorm(config, "embeddings")

    def __call__(self, hidden: Hidden, state: None, batch: Batch) -> tuple[Hidden, None]:
        def rows(table: Any, numbers: Array) -> Array:
            return table.get_value().reshape(-1, hidden.residual.shape[1]).at[numbers].get(mode="clip")

        types = rows(self.types, batch.inputs[:, 0].astype(jnp.int32))
        return self.norm(hidden.residual, types + rows(self.positions, batch.positions + self.first_position)), None


class _Attention(TextAttention):
    def __init__(self, config: ModelConfig, scope: str) -> None:
        super().__init__(config)
        heads, hidden = self.heads, Axis("hidden", config.hidden_size)
        axes = {"query": heads.queries(), "key": heads.keys(), "value": heads.keys()}
        self.qkv = Expand([matrix(f"{scope}.self.{name}", axis, hidden) for name, axis in axes.items()], bias=True)
        self.output = Contract(matrix(f"{scope}.output.dense", hidden, heads.queries()), bias=True)
        self.norm = _LayerNorm(config, f"{scope}.output")

    def __call__(self, hidden: Hidden, state: None, batch: Batch) -> tuple[Hidden, None]:
        attended = self.attend(list(self.qkv(hidden.residual, batch.live_rows)), batch)
        return self.norm(hidden.residual, self.output(attended, batch.live_rows)), None


class _FeedForward(Block):
    kind = "mlp"

    def __init__(self, config: ModelConfig, scope: str) -> None:
        hidden, inner = Axis("hidden", config.hidden_size), Axis("inner", config.fields.count("intermediate_size"))
        up, down = matrix(f"{scope}.intermediate.dense", inner, hidden), matrix(f"{scope}.output.dense", hidden, inner)
        self.mlp = UngatedMLP(up, down, read_activation(config), bias=True)
        self.norm = _LayerNorm(config, f"{scope}.output")

    def __call__(self, hidden: Hidden, state: None, batch: Batch) -> tuple[Hidden, None]:
        return self.norm(hidden.residual, self.mlp(hidden.residual, batch.live_rows)), None


def build(config: ModelConfig) -> Decoder:
    fields, pooling, width = config.fields, read_pooling(config), config.hidden_size
    fields.refuse("is_decoder", "add_cross_attention")
    fields.choice("position_embedding_type", {"absolute": None}, "absolute")
    scopes = (f"encoder.layer.{index}" for index in range(config.layer_count))
    layers: list[list[Block]] = [
        [_Attention(config, f"{each}.attention"), _FeedForward(config, each)] for each in scopes
    ]
    layers[0].insert(0, _Positions(config))
    layers[-1].append(TextPool(config))
    head = PoolingHead(width)
    if pooling.task == "score":
        dense = classifier("classifier.dense", width, config, bias=True)
        out = classifier("classifier.out_proj", pooling.labels, config, bias=True)
        head = PoolingHead(pooling.labels, dense=dense, out=out)
    return Decoder(Embedding(config, scope="embeddings.word_embeddings"), layers, head)


def _respell_bert(fields: ConfigFields) -> Mapping[str, Any]:
    return {"tie_word_embeddings": False, "first_position": 0}


def _respell_roberta(fields: ConfigFields) -> Mapping[str, Any]:
    """Its positions start after the padding's id."""
    first = fields.count("pad_token_id", 1, least=0) + 1
    positions = fields.count("max_position_embeddings", least=first + 1) - first
    return {**_respell_bert(fields), "first_position": first, "max_position_embeddings": positions}


def gguf_config(keys: Metadata, tensors: Tensors) -> Config:
    """The converter writes XLM-RoBERTa as BERT, less the positions that it never uses."""
    keys.switch("attention.causal", False)
    if "position_embd.weight" not in tensors or "token_types.weight" not in tensors:
        raise CheckpointError(f"{keys.file_name} lacks position_embd or token_types. Convert the model again.")
    config = model_config(keys, tensors)
    config |= {
        "model_type": "bert",
        "intermediate_size": keys.integer("feed_forward_length", least=1),
        "num_attention_heads": keys.integer("attention.head_count", least=1),
        "layer_norm_eps": config.pop("rms_norm_eps", 1e-12),
        "max_position_embeddings": tensors["position_embd.weight"].shape[0],
        "type_vocab_size": _as_rows(tensors["token_types.weight"]).shape[0],
    }
    if "cls.output.weight" not in tensors:
        return {POOLING: {"normalize": True}} | pooling_config(keys, tensors) | config
    if "cls.weight" not in tensors:
        raise CheckpointError(
            f"{keys.file_name} has BERT's classifier without the pooler before it, which the converter drops, so its "
            "scores would not be the model's. Use the model's safetensors."
        )
    return config


def _as_rows(tensor: FileTensor) -> FileTensor:
    """Older converters drop an axis of one."""
    return replace(tensor, shape=(1, *tensor.shape)) if len(tensor.shape) == 1 else tensor


def _restore(name: str, tensor: FileTensor, config: Config) -> Restored:
    return {name: _as_rows(tensor) if name in ("token_types.weight", "cls.output.weight") else tensor}


_GGUF_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "blk.{}.attn_q": "encoder.layer.{}.attention.self.query",
    "blk.{}.attn_k": "encoder.layer.{}.attention.self.key",
    "blk.{}.attn_v": "encoder.layer.{}.attention.self.value",
    "blk.{}.attn_output": "encoder.layer.{}.attention.output.dense",
    "blk.{}.attn_output_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "blk.{}.ffn_up": "encoder.layer.{}.intermediate.dense",
    "blk.{}.ffn_down": "encoder.layer.{}.output.dense",
    "blk.{}.layer_output_norm": "encoder.layer.{}.output.LayerNorm",
    "cls": "classifier.dense",
    "cls.output": "classifier.out_proj",
}
_RENAMES = {r"^(bert|roberta)\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
_IGNORED = (r"^(cls|lm_head|pooler|qa_outputs)\.", r"\.(position_ids|token_type_ids)$")
_BERT_CLASSIFIER = {r"^classifier\.(?=weight|bias)": "classifier.out_proj.", r"^pooler\.": "classifier."}

BERT = Architecture(
    build,
    {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu"},
    _respell_bert,
    safetensors=SafetensorsNames(_RENAMES | _BERT_CLASSIFIER, _IGNORED, known_to_mlx=False),
    gguf=GgufDialect("bert", gguf_config, _GGUF_NAMES, _restore),
    optional_tensors=("classifier.",),
    is_encoder=True,
)
XLM_ROBERTA = replace(
    BERT, respell=_respell_roberta, safetensors=SafetensorsNames(_RENAMES, _IGNORED, known_to_mlx=False)
)
