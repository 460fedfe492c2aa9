"""Opens a converted checkpoint. Its arrays are already packed, so reading rows is reading a range of bytes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import Checkpoint, RowReader, StoredTensor
from jaxinfer.formats.configs import normalize_configs
from jaxinfer.formats.converted.manifest import MANIFEST_FILE, TOWER, VALUES, Entry, parse_manifest
from jaxinfer.formats.converted.orbax_files import Leaf, leaves_of
from jaxinfer.formats.files import WINDOW_BYTES, ModelFile
from jaxinfer.formats.json_files import read_json
from jaxinfer.formats.scale_checks import checking_scales
from jaxinfer.formats.towers import tower_checkpoint
from jaxinfer.quant.encoding import TILE_OUTPUTS, UNTILED_ARRAYS, Encoding, ceil_div
from jaxinfer.quant.pack import FLOAT_DTYPES, pack_dense
from jaxinfer.quant.slicing import slice_outputs, untile_outputs
from jaxinfer.quant.tensor import QuantizedTensor
from jaxinfer.text.files import read_tokenizer

_FLOAT32 = Encoding("dense", "float32")
_MIXED_WIDTHS = (2, 3, 4, 5, 6, 8)


def open_converted(path: str | os.PathLike[str]) -> Checkpoint:
    root = Path(path).absolute()
    manifest_file = _file(root, MANIFEST_FILE)
    manifest = parse_manifest(read_json(manifest_file), manifest_file.path)
    config, generation_config = normalize_configs(str(path), manifest.config, manifest.generation_config)
    tensors, problems, files = {}, [], [manifest_file]
    for name, entry in manifest.tensors.items():
        arrays = {array: (leaf, _file(root, leaf.file_name)) for array, leaf in leaves_of(name, entry).items()}
        files += [file for _, file in arrays.values()]
        problems += [_describe_size(leaf, file) for leaf, file in arrays.values() if file.size != leaf.file_bytes]
        stored_bytes = sum(spec.nbytes for spec in entry.array_specs().values())
        for expert, tensor_name in enumerate(entry.tensor_names(name)):
            reader = _TensorReader(tensor_name, entry, arrays, expert)
            stored = StoredTensor(
                entry.shape,
                entry.encoding or _FLOAT32,
                MANIFEST_FILE,
                stored_bytes,
                reader.for_rows(),
                reader.read_values,
                entry.stored_inputs,
            )
            tensors[tensor_name] = checking_scales(tensor_name, stored)
    manifest_file.read(0, 1)  # Fails if another folder has taken this one's name since the manifest was read.
    of_tower = {
        name.removeprefix(f"{TOWER}."): tensors.pop(name) for name in [*tensors] if name.startswith(f"{TOWER}.")
    }
    tower_config = config.pop(TOWER, None) if of_tower else None
    return Checkpoint(
        name=str(path),
        config=config,
        generation_config=generation_config,
        tensors=tensors,
        load_tokenizer=partial(read_tokenizer, root),
        quantization=manifest.quantization,
        missing_weights=_summarize(problems) if problems else None,
        files=tuple(files),
        towers=(partial(tower_checkpoint, str(path), tower_config, of_tower),)
        if isinstance(tower_config, dict)
        else (),
    )


@dataclass(frozen=True)
class _TensorReader:
    name: str
    entry: Entry
    arrays: dict[str, tuple[Leaf, ModelFile]]
    expert: int

    def for_rows(self) -> Callable[[int, int], QuantizedTensor]:
        is_tiled = self.entry.encoding and not self.entry.experts and UNTILED_ARRAYS.isdisjoint(self.arrays)
        return RowReader(self.read_rows, self._gather, self._announce) if is_tiled else self.read_rows

    def read_rows(self, start: int, stop: int) -> QuantizedTensor:
        if (encoding := self.entry.encoding) is None:
            return pack_dense(self.read_values().reshape(-1, self.entry.shape[-1])[start:stop])
        outputs, inputs = self.entry.shape
        tiles = range(start // TILE_OUTPUTS, ceil_div(stop, TILE_OUTPUTS))
        arrays = {name: self._read(name, None if name in UNTILED_ARRAYS else tiles) for name in self.arrays}
        self._check_indexes(arrays, encoding)
        first = tiles.start * TILE_OUTPUTS
        held = min(tiles.stop * TILE_OUTPUTS, outputs) - first
        whole_tiles = QuantizedTensor(arrays, encoding, held, self.entry.stored_inputs or inputs)
        return slice_outputs(whole_tiles, start - first, stop - first)

    def read_values(self) -> np.ndarray:
        if (encoding := self.entry.encoding) is None:
            return self._read(VALUES, None)
        if encoding.kind != "dense" or encoding.permuted:
            raise CheckpointError(f"{self.name} is quantized, but the model needs it as plain numbers.")
        outputs, inputs = self.entry.shape
        bits = untile_outputs(self.read_rows(0, outputs), 0, outputs)["codes"][:, :inputs]
        return bits.view(FLOAT_DTYPES[encoding.float_type]).astype(np.float32)

    def _gather(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """A row is spread all through its tile, so whole tiles are read, a few at a time."""
        tiles, lanes = np.divmod(rows, TILE_OUTPUTS)
        distinct, places = np.unique(tiles, return_inverse=True)
        arrays = {}
        for name, (leaf, file) in self.arrays.items():
            arrays[name] = np.empty((len(rows), leaf.shape[1]), leaf.dtype)
            count = ceil_div(WINDOW_BYTES, leaf.chunk_bytes)
            for first in range(0, len(distinct), count):
                data = file.read_scattered(distinct[first : first + count] * leaf.chunk_bytes, leaf.chunk_bytes)
                own = (places >= first) & (places < first + count)
                arrays[name][own] = data.view(leaf.dtype).reshape(-1, *leaf.shape[1:])[
                    places[own] - first, :, lanes[own]
                ]
        return arrays

    def _announce(self, rows: np.ndarray) -> None:
        for leaf, file in self.arrays.values():
            file.announce(np.unique(rows // TILE_OUTPUTS) * leaf.chunk_bytes, leaf.chunk_bytes)

    def _read(self, name: str, tiles: range | None) -> np.ndarray:
        leaf, file = self.arrays[name]
        offset = self.expert * leaf.data_bytes // (self.entry.experts or 1)
        shape = leaf.shape if self.entry.experts is None else leaf.shape[1:]
        if tiles is not None:
            offset, shape = offset + tiles.start * leaf.chunk_bytes, (len(tiles), *shape[1:])
        return file.read_array(offset, leaf.dtype, prod(shape)).reshape(shape)

    def _check_indexes(self, arrays: dict[str, np.ndarray], encoding: Encoding) -> None:
        """Kernels follow these into memory without looking."""
        in_range = not encoding.permuted or arrays["permutation"].max() < self.entry.shape[1]
        if encoding.kind == "mixed":
            bits, starts = arrays["block_bits"], arrays["block_starts"]
            in_range &= (np.isin(bits, _MIXED_WIDTHS) & (starts >= 0) & (starts <= encoding.mixed_rows - bits)).all()
        if not in_range:
            raise CheckpointError(f"The files of {self.name} are damaged. Convert the original model again.")


def _file(root: Path, name: str) -> ModelFile:
    """An absent file is an empty one."""
    path = root / name
    try:
        return ModelFile.at(name, path)
    except FileNotFoundError:
        return ModelFile(name, 0, path)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error


def _describe_size(leaf: Leaf, file: ModelFile) -> str:
    if file.size:
        file.refuse_lfs_pointer()
    if file.size > leaf.file_bytes:
        return f"{file.path} has {file.size:,} bytes, where {leaf.file_bytes:,} are expected"
    return f"{file.path} lacks {leaf.file_bytes - file.size:,} of its {leaf.file_bytes:,} bytes"


def _summarize(problems: list[str]) -> str:
    others = f", and {len(problems) - 1:,} more files have the wrong size" if len(problems) > 1 else ""
    return f"{problems[0]}{others}. Copy the whole folder again, or convert the original model again."
