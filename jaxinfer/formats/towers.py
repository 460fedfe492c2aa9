"""Opens a model's vision tower as a checkpoint of its own: from its safetensors, or from a GGUF's `mmproj` file.

Its config is the model's, with the image processor's settings under `PROCESSOR`. Its tensors keep their file's names.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from jaxinfer.errors import CheckpointError, NoTokenizerError
from jaxinfer.formats.checkpoint import Checkpoint, StoredTensor
from jaxinfer.formats.files import Folder, ModelFile, bytes_to_download, fetch_files
from jaxinfer.formats.gguf.header import read_header
from jaxinfer.formats.gguf.metadata import Metadata
from jaxinfer.formats.gguf.tensors import describe_missing_bytes, locate_tensors
from jaxinfer.formats.json_files import read_json
from jaxinfer.formats.safetensors.dense import describe_dense
from jaxinfer.formats.safetensors.header import FileArray
from jaxinfer.formats.safetensors.names import TOWER, SafetensorsNames
from jaxinfer.formats.scale_checks import checking_scales
from jaxinfer.formats.schemes.scheme import Scheme

PROCESSOR = "image_processor"
PROJECTOR = "projector_type"
"""In the config of an `mmproj`, llama.cpp's name of the tower."""


def tower_checkpoint(name: str, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> Checkpoint:
    return Checkpoint(name, config, {}, tensors, _no_tokenizer)


def open_own_tower(
    folder: Folder, config: Mapping[str, Any], arrays: Iterable[FileArray], scheme: Scheme | None
) -> Checkpoint:
    """`arrays` are all of the model's. Where there are none, the tower has no tensors either."""
    settings = read_json(file).get(PROCESSOR) if (file := folder.files.get("processor_config.json")) else None
    if not settings and (file := folder.files.get("preprocessor_config.json")):
        settings = read_json(file)
    named = {SafetensorsNames().canonical_name(array.name).removeprefix("model."): array for array in arrays}
    own = {name: each if each.shape else each.reshaped(1) for name, each in named.items() if re.match(TOWER, name)}
    if named and not own:
        raise CheckpointError(f"{folder.name} does not hold its tensors.")
    tensors = {name: checking_scales(name, each) for name, each in scheme.take_matrices(own).items()} if scheme else {}
    tensors |= {name: describe_dense(array) for name, array in own.items()}
    return tower_checkpoint(folder.name, {**config, PROCESSOR: settings or {}}, tensors)


def mmproj_files(files: Sequence[ModelFile]) -> list[ModelFile]:
    """Those of 16 bits come first: they lose nothing, at half the size of float32."""

    def order(file: ModelFile) -> tuple[bool, int]:
        return "f16" not in file.name.lower(), file.size

    return sorted((file for file in files if "mmproj" in file.path.name.lower()), key=order)


def open_mmproj(file: ModelFile) -> Checkpoint:
    header = read_header(file)
    keys = header.metadata.under("clip")
    if not keys.switch("has_vision_encoder", False):
        raise CheckpointError(f"{file.name} holds no vision tower. Name a model's mmproj file.")
    located = locate_tensors([header])
    if missing := describe_missing_bytes(list(located.values())):
        raise CheckpointError(missing)
    of_images = {name: each for name, each in located.items() if not name.startswith(("a.", "mm.a."))}
    tensors = {name: checking_scales(name, tensor.stored()) for name, tensor in of_images.items()}
    config = {PROJECTOR: keys.text("vision.projector_type", "") or keys.text(PROJECTOR)}
    return replace(
        tower_checkpoint(file.name, config | _translated(keys.under("vision")), tensors),
        fetch=partial(fetch_files, [file]),
        download_bytes=bytes_to_download([file]),
        files=(file,),
    )


def _translated(keys: Metadata) -> dict[str, Any]:
    processor: dict[str, Any] = {name: keys.numbers(name).tolist() for name in ("image_mean", "image_std")}
    if longest_edge := keys.integer("preproc_image_size", 0):
        processor["size"] = {"longest_edge": longest_edge}
    merge = keys.integer("projector.scale_factor", 0) or keys.integer("spatial_merge_size", 0) or None
    vision = {
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_hidden_layers": keys.integer("block_count"),
        "num_attention_heads": keys.integer("attention.head_count"),
        "image_size": keys.integer("image_size"),
        "patch_size": keys.integer("patch_size"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon", 1e-6),
        "merge_size": merge,
    }
    return {"vision_config": vision, PROCESSOR: processor}


def _no_tokenizer() -> NoReturn:
    raise NoTokenizerError("A vision tower has no tokenizer.")
