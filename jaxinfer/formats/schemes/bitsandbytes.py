"""bitsandbytes: NF4 and FP4 in blocks, with or without double quantization, and int8 with a scale per output."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd, isfinite
from typing import Any

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.json_files import parse_json
from jaxinfer.formats.safetensors.header import FileArray
from jaxinfer.formats.schemes.bitstream import FIELD_SWAPS, swap_fields
from jaxinfer.formats.schemes.groups import GROUP_MULTIPLE, Groups
from jaxinfer.formats.schemes.scheme import Arrays, Estimate, Settings, is_among, modules_with, stored_matrix, take
from jaxinfer.quant.codebooks import table_values
from jaxinfer.quant.encoding import Encoding, ceil_div
from jaxinfer.quant.pack import assemble, pack_planes
from jaxinfer.quant.tensor import QuantizedTensor

CODEBOOKS = ("nf4", "fp4")
DEFAULT_BLOCK = 64
MAX_STATE_BYTES = 4096
HIGH_NIBBLE_FIRST = ((0x0F0F0F0F, 4), *FIELD_SWAPS[4])


@dataclass(frozen=True)
class QuantState:
    outputs: int
    inputs: int
    block: int
    """Blocks run through the flattened matrix, so one may span two outputs."""
    nested_block: int | None
    nested_offset: float


class BitsAndBytes:
    name = "bitsandbytes"
    notes: tuple[str, ...] = ()

    def __init__(self, config: Mapping[str, Any]) -> None:
        settings = Settings(config["quantization_config"], self.name)
        self.is_int8 = bool(settings.values.get("load_in_8bit") or settings.values.get("_load_in_8bit"))
        self.codebook = settings.choice("bnb_4bit_quant_type", CODEBOOKS, default="fp4")
        self.double_quantized = bool(settings.values.get("bnb_4bit_use_double_quant"))
        self.unquantized = settings.names("llm_int8_skip_modules") or ["lm_head"]

    def take_matrices(self, arrays: Arrays) -> dict[str, StoredTensor]:
        matrices = {f"{module}.weight": _take_int8(arrays, module) for module in modules_with(arrays, "SCB")}
        states: dict[tuple[str, int], QuantState] = {}
        for codebook in CODEBOOKS:
            for module in modules_with(arrays, _state_part(codebook)):
                matrices[f"{module}.weight"] = _take_4bit(arrays, module, codebook, states)
        return matrices

    def estimate(self, module: str, outputs: int, inputs: int) -> Estimate | None:
        if is_among(module, self.unquantized):
            return None
        if self.is_int8:
            return Estimate(_int8_encoding(inputs), outputs * (inputs + 4))
        scale_bytes = outputs * inputs // DEFAULT_BLOCK * (1 if self.double_quantized else 4)
        return Estimate(_table_encoding(self.codebook, DEFAULT_BLOCK, inputs), outputs * inputs // 2 + scale_bytes)


def _state_part(codebook: str) -> str:
    return f"weight.quant_state.bitsandbytes__{codebook}"


def _int8_encoding(inputs: int) -> Encoding:
    return Groups.of(inputs, None).affine(8, "float32", has_zeros=False)


def _table_encoding(codebook: str, block: int, inputs: int) -> Encoding:
    return Encoding("table", "float32", bits=4, group_size=gcd(block, inputs), codebook=codebook)


def _take_int8(arrays: Arrays, module: str) -> StoredTensor:
    codes = take(arrays, module, "weight").expect(("I8",), None, None)
    outputs, inputs = codes.shape
    maxima = take(arrays, module, "SCB").expect(("F32", "F16", "BF16"), outputs)
    layout = arrays.pop(f"{module}.weight_format", None)
    encoding = _int8_encoding(inputs)

    def read_rows(start: int, stop: int) -> QuantizedTensor:
        if layout and layout.read().any():
            raise CheckpointError(f"{layout} says that the weights are tiled for one GPU, which is not supported.")
        unsigned = codes.rows(start, stop).read().view(np.uint8) ^ 0x80
        scales = maxima.rows(start, stop).read().astype(np.float32)[:, None] / 127
        return assemble(encoding, inputs, codes=pack_planes(unsigned, 8), scales=scales)

    return stored_matrix((outputs, inputs), encoding, (codes, maxima), read_rows)


def _take_4bit(arrays: Arrays, module: str, codebook: str, states: dict[tuple[str, int], QuantState]) -> StoredTensor:
    codes = take(arrays, module, "weight")
    state_array = take(arrays, module, _state_part(codebook))
    # The shape is among the data. Reading it once per kind of layer spares hundreds of requests to the hub.
    kind = re.sub(r"\.\d+\.", ".", module), codes.nbytes
    first_state = states[kind] = states.get(kind) or _read_state(state_array)
    outputs, inputs, block = first_state.outputs, first_state.inputs, first_state.block
    encoding = _table_encoding(codebook, block, inputs)
    if encoding.group_size % GROUP_MULTIPLE or codes.nbytes * 2 != outputs * inputs:
        raise CheckpointError(
            f"{codes} has {codes.nbytes:,} bytes for {outputs} x {inputs} weights in blocks of {block}. It needs half "
            f"a byte for each weight, and inputs and blocks that are multiples of {GROUP_MULTIPLE}."
        )
    words = FileArray(codes.name, "U32", (outputs, inputs // 8), codes.file, codes.offset)
    table = take(arrays, module, "weight.quant_map").expect(("F32",), 16)
    scales = _take_scales(arrays, module, first_state)

    def read_rows(start: int, stop: int) -> QuantizedTensor:
        state = _read_state(state_array)
        if (state.inputs, state.block, state.nested_block) != (inputs, block, first_state.nested_block):
            raise CheckpointError(f"{state_array} differs from that of the same projection in other layers.")
        if not np.allclose(table.read(), table_values(codebook), atol=1e-4):
            raise CheckpointError(f"{table} is not the standard {codebook} table, which is not supported.")
        blocks = np.arange(start * inputs, stop * inputs, encoding.group_size) // block
        return assemble(
            encoding,
            inputs,
            codes=swap_fields(words.rows(start, stop).read(), HIGH_NIBBLE_FIRST),
            scales=_read_scales(scales, state, blocks).reshape(stop - start, -1),
        )

    return stored_matrix((outputs, inputs), encoding, (codes, table, state_array, *scales), read_rows)


def _read_state(array: FileArray) -> QuantState:
    if array.expect(("U8",), None).size > MAX_STATE_BYTES:
        raise CheckpointError(f"{array} has {array.size:,} bytes, too many for a quantization state.")
    state = parse_json(array.read().tobytes(), str(array))
    shape, offset = state.get("shape"), state.get("nested_offset", 0.0)
    sizes: list[Any] = [
        *(shape if isinstance(shape, list) else ()),
        state.get("blocksize"),
        state.get("nested_blocksize", 1),
    ]
    valid_offset = isinstance(offset, float) and isfinite(offset)
    if len(sizes) != 4 or not all(type(size) is int and 0 < size < 1 << 31 for size in sizes) or not valid_offset:
        raise CheckpointError(f"{array} does not describe a quantized matrix: {str(state)[:200]}")
    return QuantState(sizes[0], sizes[1], sizes[2], state.get("nested_blocksize"), offset)


def _take_scales(arrays: Arrays, module: str, state: QuantState) -> list[FileArray]:
    """Each block's maximum, or with double quantization its code, the codes' own maxima and their table."""
    blocks = ceil_div(state.outputs * state.inputs, state.block)
    maxima = take(arrays, module, "weight.absmax")
    if state.nested_block is None:
        return [maxima.expect(("F32",), blocks)]
    return [
        maxima.expect(("U8",), blocks),
        take(arrays, module, "weight.nested_absmax").expect(("F32",), ceil_div(blocks, state.nested_block)),
        take(arrays, module, "weight.nested_quant_map").expect(("F32",), 256),
    ]


def _read_scales(scales: list[FileArray], state: QuantState, blocks: np.ndarray) -> np.ndarray:
    if state.nested_block is None:
        return _read_at(scales[0], blocks)
    codes, maxima, table = scales
    nested = table.read()[_read_at(codes, blocks)] * _read_at(maxima, blocks // state.nested_block)
    return nested + np.float32(state.nested_offset)


def _read_at(array: FileArray, ascending: np.ndarray) -> np.ndarray:
    first = int(ascending[0])
    return array.rows(first, int(ascending[-1]) + 1).read()[ascending - first]
