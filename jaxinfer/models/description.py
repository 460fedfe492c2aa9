"""A checkpoint matched with its architecture: all that can be known without reading a weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
from flax import nnx

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import Checkpoint, StoredTensor
from jaxinfer.formats.transforms import as_options_ask, with_estimated_tensors
from jaxinfer.models.architectures import ARCHITECTURES
from jaxinfer.models.blocks import HEAD, AttentionBlock, Embedding, Head
from jaxinfer.models.config import ConfigFields, ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.feed_forward import Experts
from jaxinfer.models.parts import CacheNeed, Part, PartKind
from jaxinfer.models.sharding import MatrixShards, divide, shard_matrix
from jaxinfer.models.weights import Matrix, Weight
from jaxinfer.options import EngineOptions


@dataclass(frozen=True)
class ModelDescription:
    checkpoint: Checkpoint
    config: ModelConfig
    decoder: Decoder
    """Abstract: its weights are placeholders."""
    _parts: dict[int, tuple[Part, ...]] = field(default_factory=dict, init=False, repr=False)

    @property
    def tied(self) -> bool:
        return self.config.tied_head

    @cached_property
    def cache_windows(self) -> tuple[int | None, ...]:
        """The kinds of cache that the layers need, each with a pool of its own. None, for no window, comes first."""
        windows = {block.attention.window for block in self.decoder.blocks if isinstance(block, AttentionBlock)}
        return tuple(sorted(windows, key=lambda window: window or 0))

    def build(self, context_tokens: int) -> Decoder:
        """A new abstract decoder, whose RoPE suits this context."""
        return ARCHITECTURES[self.config.model_type].build(replace(self.config, context_tokens=context_tokens))

    def shards(self, weight: Matrix, tensor_parallel_size: int) -> MatrixShards:
        return shard_matrix(weight, self.checkpoint.tensors[weight.sources[0]], self.config, tensor_parallel_size)

    def parts(self, tensor_parallel_size: int) -> tuple[Part, ...]:
        if tensor_parallel_size not in self._parts:
            self._parts[tensor_parallel_size] = tuple(self._part(m, tensor_parallel_size) for m in self.decoder.parts)
        return self._parts[tensor_parallel_size]

    def _part(self, module: nnx.Module, devices: int) -> Part:
        kind, weights = kind_of(module), weights_of(module)
        matrices = [self.shards(weight, devices) for weight in weights if isinstance(weight, Matrix)]
        vector_bytes = sum(4 * divide(w.axis, self.config, devices).width for w in weights if not isinstance(w, Matrix))
        chosen = module.feed_forward.chosen if kind == "experts" else 1  # type: ignore[attr-defined]
        expanding = [m for m in matrices if m.split == "output" and m.gathered_inputs is None]
        part = Part(
            kind=kind,
            weight_bytes=vector_bytes + sum(m.nbytes for m in matrices),
            active_bytes=vector_bytes
            + sum(m.nbytes * chosen // m.experts if m.experts else m.nbytes for m in matrices),
            widest_input=chosen * max(m.inputs.width for m in matrices),
            widest_output=chosen * max(self.config.hidden_size, sum(m.outputs.width for m in expanding)),
        )
        if isinstance(module, Embedding):
            row_bytes = part.weight_bytes // matrices[0].outputs.width
            return replace(part, active_bytes=row_bytes, widest_output=self.config.hidden_size)
        if isinstance(module, AttentionBlock):
            heads, kv_heads, _ = (m.outputs.width // self.config.head_dim for m in expanding)
            return replace(part, heads=heads, cache=CacheNeed(kv_heads, self.config.head_dim, module.attention.window))
        return part


def kind_of(module: Any) -> PartKind:
    if isinstance(module, Embedding):
        return "embedding"
    if isinstance(module, Head):
        return "head"
    if isinstance(module, AttentionBlock):
        return "attention"
    return "experts" if isinstance(module.feed_forward, Experts) else "mlp"


def weights_of(module: nnx.Module) -> list[Weight]:
    return jax.tree.leaves(module)


def describe_model(checkpoint: Checkpoint, options: EngineOptions) -> ModelDescription:
    config = _read_config(checkpoint)
    decoder = ARCHITECTURES[config.model_type].build(config)
    weights = weights_of(decoder)
    shapes = {name: shape for weight in weights for name, shape in weight.shapes.items()}
    if checkpoint.tensors:
        checkpoint = replace(checkpoint, tensors=_matching_tensors(checkpoint, shapes))
    else:
        checkpoint = with_estimated_tensors(checkpoint, shapes)
    checkpoint = as_options_ask(checkpoint, options)
    return ModelDescription(replace(checkpoint, tensors=_with_alike_experts(checkpoint, weights)), config, decoder)


def _read_config(checkpoint: Checkpoint) -> ModelConfig:
    values = dict(checkpoint.config)
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type.lower() not in ARCHITECTURES:
        found = f"is of the architecture {model_type!r:.80}" if model_type else "has no model_type in its config"
        raise CheckpointError(f"{checkpoint.name} {found}. jaxinfer supports: {', '.join(ARCHITECTURES)}.")
    architecture = ARCHITECTURES[model_type.lower()]
    values |= ConfigFields(values).section("text_config").values  # The text half of a multimodal model.
    if (
        f"{HEAD}.weight" in checkpoint.tensors
    ):  # transformers uses a head that is in the file, whatever the config says.
        values["tie_word_embeddings"] = False
    return ModelConfig.read(
        ConfigFields({**architecture.defaults, **values, "model_type": model_type.lower()}),
        overflows_float16=architecture.overflows_float16,
        context_extension=architecture.context_extension,
    )


def _matching_tensors(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, StoredTensor]:
    remedy = "The config and the weights may come from different models: download both again."
    for name, shape in shapes.items():
        if (tensor := checkpoint.tensors.get(name)) is None:
            raise CheckpointError(f"{checkpoint.name} lacks the tensor {name}, which its config calls for. {remedy}")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name} in {tensor.file} has the shape {list(tensor.shape)}, and the config calls for {list(shape)}. "
                + remedy
            )
    for name, tensor in checkpoint.tensors.items():
        # AutoGPTQ writes a bias of zeros for every layer that has none.
        is_filler = checkpoint.quantization == "gptq" and name.removesuffix(".bias") + ".weight" in shapes
        if name not in shapes and not is_filler:
            raise CheckpointError(f"{tensor.file} holds the tensor {name}, which this model does not use. {remedy}")
    return {name: checkpoint.tensors[name] for name in shapes}


def _with_alike_experts(checkpoint: Checkpoint, weights: list[Weight]) -> Mapping[str, StoredTensor]:
    """Experts are stacked, so they need one encoding. Those with mixed widths get the rows of the longest."""
    tensors = dict(checkpoint.tensors)
    for weight in weights:
        if not isinstance(weight, Matrix) or len({tensors[name].encoding for name in weight.sources}) == 1:
            continue
        longest = max((tensors[name].encoding for name in weight.sources), key=lambda encoding: encoding.mixed_rows)
        for name in weight.sources:
            if replace(tensors[name].encoding, mixed_rows=longest.mixed_rows) != longest:
                raise CheckpointError(
                    f"{name} in {tensors[name].file} is quantized differently from other experts of its layer, "
                    "which jaxinfer does not support. Use a checkpoint with one type per layer."
                )
            tensors[name] = replace(tensors[name], encoding=longest)
    return tensors
