"""Opens a folder of `config.json` and safetensors as a checkpoint."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from jaxinfer.formats.checkpoint import Checkpoint, StoredTensor
from jaxinfer.formats.configs import normalize_configs, read_config, read_generation_config
from jaxinfer.formats.files import Folder, ModelFile, bytes_to_download, fetch_files
from jaxinfer.formats.safetensors import mlx_layout
from jaxinfer.formats.safetensors.dense import describe_dense
from jaxinfer.formats.safetensors.header import Header, read_header
from jaxinfer.formats.safetensors.names import SafetensorsNames, by_canonical_name
from jaxinfer.formats.safetensors.shards import Shards, explain_pickles, find_shards, pickled_weights
from jaxinfer.formats.scale_checks import checking_scales
from jaxinfer.formats.schemes.mlx import is_mlx
from jaxinfer.formats.schemes.table import find_scheme
from jaxinfer.formats.sentence_transformers import read_pooling_settings
from jaxinfer.formats.tokenizer_files import load_folder_tokenizer, tokenizer_files
from jaxinfer.formats.towers import open_own_tower

PARALLEL_REQUESTS = 8
LISTED_NAMES = 4


def open_safetensors(folder: Folder, names: Mapping[str, SafetensorsNames], chosen: str | None = None) -> Checkpoint:
    """`names` are by `model_type`. A model of any other type opens with the usual names."""
    config, generation_config = normalize_configs(folder.name, read_config(folder), read_generation_config(folder))
    config |= read_pooling_settings(folder)
    shards = find_shards(folder, chosen)
    headers = _read_headers(shards.files)
    scheme = find_scheme(config, (array.name for header in headers for array in header.arrays))
    missing_weights = _explain_missing(folder, shards, headers)

    tensors: dict[str, StoredTensor] = {}
    # A truncated file's header is complete, but some quantized formats keep shapes among the data.
    if not shards.absent and not (missing_weights and scheme):
        own_names = names.get(str(config.get("model_type")).lower(), SafetensorsNames())
        arrays = by_canonical_name((array for header in headers for array in header.arrays), own_names)
        shifted_norms: list[str] = []
        if is_mlx(config) or any(header.saved_by_mlx for header in headers):
            mlx_layout.require_known_layout(own_names, config.get("model_type"))
            shifted_norms, arrays = mlx_layout.shifted_norms(arrays, own_names), mlx_layout.restore_arrays(arrays)
        if scheme:
            tensors = {name: checking_scales(name, matrix) for name, matrix in scheme.take_matrices(arrays).items()}
        tensors |= own_names.take(arrays)
        tensors |= {name: describe_dense(array) for name, array in arrays.items()}
        tensors |= {name: mlx_layout.less_one(tensors[name]) for name in shifted_norms}
        tensors = {new: part for item in tensors.items() for new, part in own_names.restore(*item, config).items()}

    all_arrays = [array for header in headers for array in header.arrays] if tensors else []
    needed = tokenizer_files(folder) + shards.files
    return Checkpoint(
        name=folder.name,
        config=config,
        generation_config=generation_config,
        tensors=tensors,
        load_tokenizer=lambda: load_folder_tokenizer(folder),
        quantization=scheme.name if scheme and _is_quantized(tensors) else None,
        missing_weights=missing_weights,
        fetch=lambda: fetch_files(needed),
        download_bytes=bytes_to_download(needed),
        files=tuple(shards.files),
        notes=shards.notes + (scheme.notes if scheme else ()),
        towers=(partial(open_own_tower, folder, config, all_arrays, scheme),) if config.get("vision_config") else (),
    )


def _is_quantized(tensors: Mapping[str, StoredTensor]) -> bool:
    """A model that was turned back into 16 bits often keeps its `quantization_config`."""
    return not tensors or any(tensor.encoding.kind != "dense" for tensor in tensors.values())


def _read_headers(files: list[ModelFile]) -> list[Header]:
    if all(file.on_disk for file in files):
        return [read_header(file) for file in files]
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(read_header, files))


def _explain_missing(folder: Folder, shards: Shards, headers: list[Header]) -> str | None:
    if not shards.files:
        if pickles := pickled_weights(folder):
            return explain_pickles(folder.name, pickles[0])
        if not shards.absent:
            return f"The weights are missing: {folder.name} has a config but no safetensors or GGUF file."
    if shards.absent:
        names = ", ".join(shards.absent[:LISTED_NAMES])
        if len(shards.absent) > LISTED_NAMES:
            names += f" and {len(shards.absent) - LISTED_NAMES} more"
        lacking = (shards.listed_bytes or 0) - sum(array.nbytes for header in headers for array in header.arrays)
        amount = f" ({lacking:,} bytes of weights)" if lacking > 0 else ""
        return f"{folder.name} is missing {names}{amount}. Finish or repeat the download."
    cut = [
        f"{file.path} is truncated: {header.missing_bytes:,} bytes are missing after the {file.size:,} that it has."
        for file, header in zip(shards.files, headers, strict=True)
        if header.missing_bytes
    ]
    return " ".join([*cut[:LISTED_NAMES], "Finish or repeat the download."]) if cut else None
