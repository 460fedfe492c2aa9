"""Finds each tensor's bytes in a GGUF's parts, and reads its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.files import ModelFile
from jaxinfer.formats.gguf.header import Header, TensorEntry, damaged
from jaxinfer.formats.gguf.tensor_types import TENSOR_TYPES, TensorType, type_name
from jaxinfer.quant.encoding import round_up
from jaxinfer.quant.tensor import QuantizedTensor

_MAX_DIMENSION = 1 << 24


@dataclass(frozen=True)
class FileTensor:
    file: ModelFile
    offset: int
    shape: tuple[int, ...]
    type: TensorType
    paired_head_size: int = 0
    """Set where the file puts the two rows of a rotary pair side by side, and transformers half a head apart."""
    added: float = 0.0
    """What the converter added to every value."""

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.block_inputs * self.type.block_bytes

    @property
    def nbytes(self) -> int:
        return prod(self.shape[:-1]) * self.row_bytes

    @property
    def is_present(self) -> bool:
        return self.offset + self.nbytes <= self.file.size

    def narrowed(self, start: int, count: int) -> "FileTensor":
        """A range of the first axis."""
        offset = self.offset + start * self.nbytes // self.shape[0]
        return replace(self, offset=offset, shape=(count, *self.shape[1:]))

    def unstacked(self) -> Iterator["FileTensor"]:
        for index in range(self.shape[0]):
            yield replace(self.narrowed(index, 1), shape=self.shape[1:])

    def read_rows(self, start: int, stop: int) -> QuantizedTensor:
        if not (head := self.paired_head_size):
            return self.type.repack(self._read_bytes(start, stop))
        first = start - start % head
        rows = self._in_transformers_order(self._read_bytes(first, round_up(stop, head)))
        return self.type.repack(rows[start - first : stop - first])

    def read_values(self) -> np.ndarray:
        values = self.type.decode(self._read_bytes(0, prod(self.shape[:-1]))).reshape(self.shape) - self.added
        return self._in_transformers_order(values) if self.paired_head_size else values

    def stored(self) -> StoredTensor:
        return StoredTensor(
            self.shape, self.type.encoding, self.file.name, self.nbytes, self.read_rows, self.read_values
        )

    def _read_bytes(self, start: int, stop: int) -> np.ndarray:
        data = self.file.read_array(self.offset + start * self.row_bytes, np.uint8, (stop - start) * self.row_bytes)
        return data.reshape(stop - start, self.row_bytes)

    def _in_transformers_order(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1, self.paired_head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def locate_tensors(headers: Sequence[Header]) -> dict[str, FileTensor]:
    """Tensors follow one another with no gap. That tells a wrong offset or shape from a file that is only cut short."""
    tensors: dict[str, FileTensor] = {}
    for header in headers:
        expected_offset = 0
        for entry in sorted(header.tensors, key=lambda entry: entry.offset):
            if entry.name in tensors:
                raise damaged(header.file, f"tensor {entry.name} is listed twice")
            if entry.offset != expected_offset:
                problem = f"tensor {entry.name} has the offset {entry.offset:,}, where {expected_offset:,} must follow"
                raise damaged(header.file, problem)
            tensors[entry.name] = tensor = _locate(entry, header)
            expected_offset += round_up(tensor.nbytes, header.alignment)
    return tensors


def describe_missing_bytes(tensors: Sequence[FileTensor]) -> str | None:
    needed = {tensor.file.name: tensor for tensor in sorted(tensors, key=lambda tensor: tensor.offset)}
    shortfalls = [
        f"{name} is cut short: {last.offset + last.nbytes - last.file.size:,} of its {last.offset + last.nbytes:,} "
        "bytes are missing."
        for name, last in sorted(needed.items())
        if not last.is_present
    ]
    return " ".join([*shortfalls, "Let the download finish, or start it again."]) if shortfalls else None


def _locate(entry: TensorEntry, header: Header) -> FileTensor:
    if not (tensor_type := TENSOR_TYPES.get(entry.type_number)):
        supported = ", ".join(known.name for known in TENSOR_TYPES.values())
        raise CheckpointError(
            f"{header.file.name}: tensor {entry.name} has the type {type_name(entry.type_number)}, which is not "
            f"supported. Get another quantization of the model. The supported types are {supported}."
        )
    if not all(0 < size <= _MAX_DIMENSION for size in entry.shape) or entry.shape[-1] % tensor_type.block_inputs:
        raise damaged(
            header.file, f"tensor {entry.name} of type {tensor_type.name} cannot have the shape {entry.shape}"
        )
    return FileTensor(header.file, header.data_start + entry.offset, entry.shape, tensor_type)
