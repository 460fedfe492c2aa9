"""Opens a checkpoint with its architecture's names, and checks it against the model that its config describes."""

import os
from collections.abc import Mapping
from dataclasses import replace

from jaxinfer.errors import CheckpointError, SeveralModelsError
from jaxinfer.formats.checkpoint import Checkpoint, StoredTensor
from jaxinfer.formats.gguf.dialect import GgufDialect
from jaxinfer.formats.open import open_files
from jaxinfer.formats.transforms import apply_load_options, with_estimated_tensors
from jaxinfer.models.architecture import Architecture
from jaxinfer.models.architectures import ARCHITECTURES
from jaxinfer.models.blocks import HEAD
from jaxinfer.models.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.description import ModelDescription
from jaxinfer.models.gguf_estimates import as_ggufs
from jaxinfer.models.mtp import with_final_states
from jaxinfer.models.pooling import SCORE, read_pooling, with_pooling_head, with_pooling_option
from jaxinfer.models.stored_weights import check_shapes, weights_of
from jaxinfer.models.weights import Matrix, Weight
from jaxinfer.options import GGUF_TYPES, EngineOptions


def open_checkpoint(model: str | os.PathLike[str], options: EngineOptions) -> Checkpoint:
    """Reads headers and configs alone. Weights that are still on the hub stay there until `Checkpoint.fetch`.

    A type of GGUF in the options chooses among several files. Of any other model, it gives an estimate of that file.
    """
    names = {model_type: architecture.safetensors for model_type, architecture in ARCHITECTURES.items()}
    wanted = options.quantization if options.quantization in GGUF_TYPES else None
    try:
        checkpoint = open_files(model, options, names, gguf_dialects())
    except SeveralModelsError:
        if not wanted or os.fspath(model).upper().endswith(f":{wanted}"):
            raise
        checkpoint, wanted = open_files(f"{os.fspath(model)}:{wanted}", options, names, gguf_dialects()), None
    checkpoint = with_pooling_option(checkpoint, options.pooling)
    if wanted and wanted != checkpoint.gguf_type:
        return next(as_ggufs(describe_model(checkpoint, EngineOptions()), [wanted]))[1]
    return checkpoint


def gguf_dialects() -> dict[str, GgufDialect]:
    dialects = [each.gguf for each in ARCHITECTURES.values() if each.gguf]
    return {name: replace(dialect, name=name) for dialect in dialects for name in (dialect.name, *dialect.other_names)}


def describe_model(checkpoint: Checkpoint, options: EngineOptions, *, with_mtp: bool = False) -> ModelDescription:
    """`with_mtp` includes the checkpoint's own head for guessing, if it has one."""
    model_type = _model_type(checkpoint)
    architecture = ARCHITECTURES[model_type]
    config = architecture.read_config({**checkpoint.config, "model_type": model_type})
    checkpoint = _with_embedding_from_head(architecture, config, checkpoint)
    if (pooling := read_pooling(config)).task != "generate" and not config.is_encoder:
        build, optional = with_pooling_head(architecture.build, pooling), (HEAD, SCORE, *architecture.optional_tensors)
        architecture = replace(architecture, build=build, mtp=None, optional_tensors=optional)
    config, decoder = _build(architecture, config, checkpoint)
    builder, holds_mtp = architecture.build, _holds_mtp(architecture, config, checkpoint)
    mtp_builder = architecture.mtp if with_mtp and holds_mtp else None
    if mtp_builder:
        decoder, builder = with_final_states(decoder), lambda config: with_final_states(architecture.build(config))
    weights = weights_of(decoder) + (weights_of(mtp_builder(config)) if mtp_builder else [])
    shapes = {name: shape for weight in weights for name, shape in weight.shapes.items()}
    roles = {name: weight.role for weight in weights for name in weight.shapes}
    for table in decoder.tables:
        shapes |= table.shapes
        roles |= dict.fromkeys(table.sources, "table")
    if checkpoint.tensors:
        _check_tensors(checkpoint, shapes, architecture.optional_tensors)
        _check_tables(checkpoint, decoder)
        tensors = {name: replace(checkpoint.tensors[name], role=role) for name, role in roles.items()}
        checkpoint = replace(checkpoint, tensors=tensors)
    else:
        checkpoint = with_estimated_tensors(checkpoint, shapes, roles)
    checkpoint = apply_load_options(checkpoint, options)
    checkpoint = replace(checkpoint, tensors=_with_alike_experts(checkpoint, weights))
    return ModelDescription(checkpoint, config, decoder, builder, mtp_builder, holds_mtp)


def _holds_mtp(architecture: Architecture, config: ModelConfig, checkpoint: Checkpoint) -> bool:
    """Quantizers often drop the head and keep its config, so the config decides only where there are no tensors."""
    if architecture.mtp is None or checkpoint.tensors:
        return architecture.mtp is not None and any(name.startswith("mtp.") for name in checkpoint.tensors)
    return any(config.fields.values.get(name) for name in ("mtp_num_hidden_layers", "num_nextn_predict_layers"))


def _model_type(checkpoint: Checkpoint) -> str:
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type.lower() not in ARCHITECTURES:
        found = f"is of the architecture {model_type!r:.80}" if model_type else "has no model_type in its config"
        raise CheckpointError(f"{checkpoint.name} {found}. jaxinfer supports: {', '.join(ARCHITECTURES)}.")
    return model_type.lower()


def _with_embedding_from_head(architecture: Architecture, config: ModelConfig, checkpoint: Checkpoint) -> Checkpoint:
    """Of two tied tensors, `safetensors.save_model` keeps the one whose name sorts first, which is the head."""
    if not config.tied_head or not checkpoint.tensors or "model.embed_tokens.weight" in checkpoint.tensors:
        return checkpoint
    untied = weights_of(architecture.build(replace(config, tied_head=False)))
    names = {weight.role: name for weight in reversed(untied) for name in weight.shapes}
    embedding, head = names["embedding"], names.get("head")
    if embedding in checkpoint.tensors or head not in checkpoint.tensors:
        return checkpoint
    tensors = {embedding if name == head else name: tensor for name, tensor in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors)


def _build(architecture: Architecture, config: ModelConfig, checkpoint: Checkpoint) -> tuple[ModelConfig, Decoder]:
    """As in transformers, a head that is in the file is used, whatever the config says."""
    decoder = architecture.build(config)
    if config.tied_head and checkpoint.tensors.keys() - {name for w in weights_of(decoder) for name in w.shapes}:
        # Only the untied model can say what this architecture calls its head.
        untied_config = replace(config, tied_head=False)
        untied = architecture.build(untied_config)
        if any(w.role == "head" and w.shapes.keys() <= checkpoint.tensors.keys() for w in weights_of(untied)):
            return untied_config, untied
    return config, decoder


def _check_tensors(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]], optional: tuple[str, ...]) -> None:
    remedy = "The config and the weights may come from different models: download both again."
    check_shapes(checkpoint, shapes, remedy)
    # AutoGPTQ and early AutoRound write a bias of zeros for every layer that has none.
    has_fillers = checkpoint.quantization in ("gptq", "auto-round")
    for name, tensor in checkpoint.tensors.items():
        is_filler = has_fillers and name.removesuffix(".bias") + ".weight" in shapes
        if name not in shapes and not is_filler and not name.startswith(optional):
            raise CheckpointError(f"{tensor.file} holds the tensor {name}, which this model does not use. {remedy}")


def _check_tables(checkpoint: Checkpoint, decoder: Decoder) -> None:
    """Rows travel alone, and all in one form."""
    for table in decoder.tables:
        for name in table.sources:
            tensor, encoding = checkpoint.tensors[name], checkpoint.tensors[table.sources[0]].encoding
            if tensor.encoding != encoding or encoding.permuted or encoding.kind == "mixed":
                raise CheckpointError(
                    f"{name} in {tensor.file} is read by row, so it needs one type in all its parts, and neither "
                    "act-order nor EXL2. Use another quantization of the model."
                )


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
