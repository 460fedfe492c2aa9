"""Describes the GGUF that llama.cpp would make of a model, from its config alone."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import prod

from jaxinfer.formats.checkpoint import Checkpoint, StoredTensor
from jaxinfer.formats.gguf.dialect import NAMES
from jaxinfer.formats.gguf.mixes import FileMatrix, Traits, choose_types
from jaxinfer.formats.gguf.parts import with_tag_in_name
from jaxinfer.formats.transforms import unreadable_tensor
from jaxinfer.models.architectures import ARCHITECTURES
from jaxinfer.models.description import ModelDescription
from jaxinfer.models.stored_weights import weights_of
from jaxinfer.models.tables import Table
from jaxinfer.models.weights import Matrix, Vector
from jaxinfer.quant.encoding import Encoding

# A token's text, its kind and a merge. Real vocabularies take from 25 to 60 bytes for each.
_HEADER_BYTES_PER_TOKEN = 36
_HEADER_BYTES_PER_TENSOR = 60
_FLOAT32, _FLOAT32_BYTES = Encoding("dense", "float32"), 4
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_FILE_SCOPE = re.compile(r"^(blk|mtp)\.\{\}\.")
_TABLE = "per_layer_token_embd"
_JOINS_GATES = ("qwen35", "qwen4exp")
"""The converter joins their linear attention's gate to its queries, keys and values, so the four have one type."""


def as_ggufs(model: ModelDescription, file_types: Iterable[str]) -> Iterator[tuple[str, Checkpoint]]:
    """Each file's usual name, and its tensors, which cannot be read.

    All the experts of a stack are one object, since a model may have 100,000.
    """
    architecture = ARCHITECTURES[model.config.model_type]
    mtp_weights = weights_of(architecture.mtp(model.config)) if architecture.mtp and model.holds_mtp else []
    weights = [weight for weight in weights_of(model.decoder) + mtp_weights if weight.role != "adapter"]
    vectors = {weight.source: weight for weight in weights if isinstance(weight, Vector)}
    stacks = {weight.sources[0]: weight for weight in weights if isinstance(weight, Matrix)}
    in_file = _file_matrices(model, stacks, architecture.gguf.names if architecture.gguf else NAMES)
    if architecture.gguf and architecture.gguf.name in _JOINS_GATES:
        joined = {each.layer: each for each in in_file.values() if each.name == "attn_qkv"}
        in_file |= {name: joined[each.layer] for name, each in in_file.items() if each.name == "attn_gate"}
    tables: dict[Table, FileMatrix] = {table: FileMatrix(_TABLE, -1, table.width) for table in model.decoder.tables}
    traits = Traits(
        layers=len(model.decoder.layer_ends) + bool(mtp_weights),
        experts=max((len(weight.sources) for weight in stacks.values() if weight.stacked), default=0),
        heads_per_kv_head=model.config.heads // model.config.kv_heads,
        is_70b=model.config.model_type in ("llama", "qwen2") and model.config.layer_count == 80,
    )
    header_bytes = _HEADER_BYTES_PER_TOKEN * model.config.vocab_size
    header_bytes += _HEADER_BYTES_PER_TENSOR * (len(vectors) + len(stacks))

    adapters = {name: tensor for name, tensor in model.checkpoint.tensors.items() if tensor.role == "adapter"}

    for file_type in file_types:
        types = choose_types(file_type, list({*in_file.values(), *tables.values()}), traits)
        file = with_tag_in_name(os.path.basename(os.path.abspath(model.checkpoint.name)), file_type)
        missing = (
            f"-q {file_type} sizes a file that jaxinfer does not make. Fetch {file} and name that, or its repository "
            f"as ORG/NAME:{file_type}. --load-format dummy runs random weights of its size."
        )
        groups: list[tuple[tuple[str, ...], StoredTensor]] = []
        for name, vector in vectors.items():
            shape = vector.shapes[name]
            size = _FLOAT32_BYTES * prod(shape)
            groups.append(((name,), unreadable_tensor(shape, _FLOAT32, size, vector.role, missing)))
        matrices = [
            (each.sources, (each.source_rows or each.outputs.size, each.inputs.size), each.role, types[in_file[name]])
            for name, each in stacks.items()
        ]
        matrices += [
            ((name,), (rows, table.width), "table", types[matrix])
            for table, matrix in tables.items()
            for name, (rows, _) in table.shapes.items()
        ]
        for names, shape, role, kind in matrices:
            size = prod(shape) // kind.block_inputs * kind.block_bytes
            groups.append((names, unreadable_tensor(shape, kind.encoding, size, role, missing)))
        estimate = replace(
            model.checkpoint,
            tensors={name: tensor for names, tensor in groups for name in names} | adapters,
            quantization=file_type,
            gguf_type=file_type,
            missing_weights=missing,
            fetch=lambda: None,
            download_bytes=header_bytes + sum(len(names) * tensor.stored_bytes for names, tensor in groups),
            files=(),
            transforms=(file_type,),
            notes=(),
        )
        yield file, estimate


def _file_matrices(
    model: ModelDescription, stacks: Mapping[str, Matrix], names: Mapping[str, str]
) -> dict[str, FileMatrix]:
    """By canonical name. An MTP head is the layer after the last."""
    theirs = {ours.removesuffix(".weight"): name.removesuffix(".weight") for name, ours in reversed([*names.items()])}
    matrices = {}
    for name, weight in stacks.items():
        numbers = _NUMBER.findall(name)
        template = _NUMBER.sub("{}", name).removesuffix(".weight")
        layer = model.config.layer_count if name.startswith("mtp.") else int(numbers[0]) if numbers else -1
        matrices[name] = FileMatrix(_FILE_SCOPE.sub("", theirs.get(template, template)), layer, weight.inputs.size)
    return matrices
