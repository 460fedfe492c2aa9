"""EXL2: inputs sorted by importance, in groups of mixed widths, with 4-bit scales that are squared."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from math import ceil
from typing import Any

import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.safetensors.header import FileArray
from jaxinfer.formats.schemes.bitstream import read_packed_outputs, stream_to_planes
from jaxinfer.formats.schemes.scheme import Arrays, Estimate, Settings, modules_with, stored_matrix, take
from jaxinfer.quant.encoding import BLOCK_INPUTS, Encoding, ceil_div
from jaxinfer.quant.pack import assemble
from jaxinfer.quant.tensor import QuantizedTensor

WIDTHS = (2, 3, 4, 5, 6, 8)
PADDING_SHARE = 0.05
"""Of the codes' bytes, spent on giving layers equal shapes so that they share compiled programs."""
SCALE_BITS_PER_WEIGHT = 4 / 64
"""For estimates: a typical group has 64 inputs."""


@dataclass(frozen=True)
class Matrix:
    module: str
    codes: FileArray
    groups: FileArray
    scales: FileArray
    max_scales: FileArray
    positions: FileArray
    """The stored input that holds each input."""

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def kind(self) -> tuple[str, int]:
        """The projection's name and its outputs."""
        return self.module.rpartition(".")[2], self.codes.shape[1]


class Exl2:
    name = "exl2"
    notes: tuple[str, ...] = ()

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings(config.get("quantization_config") or {}, "EXL2")
        self.vocab_size = config.get("vocab_size")

    def take_matrices(self, arrays: Arrays) -> dict[str, StoredTensor]:
        matrices = [_take_matrix(arrays, module) for module in modules_with(arrays, "q_weight")]
        padded_rows = _shared_rows(matrices)
        return {
            f"{matrix.module}.weight": _describe(matrix, self._outputs(matrix), padded_rows[matrix.kind, matrix.rows])
            for matrix in matrices
        }

    def estimate(self, module: str, outputs: int, inputs: int) -> Estimate | None:
        """`bits` is the layers' average, scales included; the head has about `head_bits` before scales."""
        key = "head_bits" if module == "lm_head" else "bits"
        bits = self.settings.values.get(key, 6 if module == "lm_head" else None)
        if not isinstance(bits, int | float) or not 2 <= bits <= 16:
            self.settings.refuse(key, "It should be a number from 2 to 16.")
        if bits == 16:
            return None
        code_bits = bits + 0.3 if module == "lm_head" else (bits - SCALE_BITS_PER_WEIGHT) * (1 + PADDING_SHARE)
        rows = ceil(min(max(code_bits, WIDTHS[0]), WIDTHS[-1]) * ceil_div(inputs, BLOCK_INPUTS))
        return Estimate(_encoding(rows), int(outputs * inputs * (code_bits if module == "lm_head" else bits) / 8))

    def _outputs(self, matrix: Matrix) -> int:
        """The file pads outputs to a multiple of 32, which in practice lengthens the head alone."""
        padded = matrix.codes.shape[1]
        is_padded_head = matrix.module == "lm_head" and self.vocab_size in range(padded - 31, padded)
        return int(self.vocab_size or 0) if is_padded_head else padded


def _encoding(rows: int) -> Encoding:
    return Encoding("mixed", mixed_rows=rows, permuted=True)


def _take_matrix(arrays: Arrays, module: str) -> Matrix:
    codes = take(arrays, module, "q_weight").expect(("I32",), None, None)
    max_scales = take(arrays, module, "q_scale_max").expect(("F16",), None)
    arrays.pop(f"{module}.q_perm", None)
    return Matrix(
        module,
        codes,
        take(arrays, module, "q_groups").expect(("I16", "U16"), 2 * max_scales.size),
        take(arrays, module, "q_scale").expect(("I32",), max_scales.size, ceil_div(codes.shape[1], 8)),
        max_scales,
        take(arrays, module, "q_invperm").expect(("I32", "I16", "I64"), None),
    )


def _shared_rows(matrices: list[Matrix]) -> dict[tuple[tuple[str, int], int], int]:
    """For each kind of matrix and count of rows, the count to pad it to. The cheapest merges are made first."""
    counts: dict[tuple[str, int], Counter[int]] = defaultdict(Counter)
    for matrix in matrices:
        counts[matrix.kind][matrix.rows] += 1
    spare_words = PADDING_SHARE * sum(matrix.codes.size for matrix in matrices)
    while True:
        merges = [
            ((larger - rows) * kind[1] * sizes[rows], kind, rows, larger)
            for kind, sizes in counts.items()
            for rows, larger in pairwise(sorted(sizes))
        ]
        if not merges or min(merges)[0] > spare_words:
            break
        words, kind, rows, larger = min(merges)
        spare_words -= words
        counts[kind][larger] += counts[kind].pop(rows)
    return {(m.kind, m.rows): min(rows for rows in counts[m.kind] if rows >= m.rows) for m in matrices}


def _describe(matrix: Matrix, outputs: int, padded_rows: int) -> StoredTensor:
    inputs = matrix.positions.size
    encoding = _encoding(padded_rows)

    def read_rows(start: int, stop: int) -> QuantizedTensor:
        group_of_block, block_bits = _read_blocks(matrix)
        words = matrix.codes.read_columns(start, stop).view(np.uint32)
        row = 0
        for bits, run in groupby(block_bits.tolist()):
            rows = slice(row, row + bits * len(list(run)))
            words[rows], row = stream_to_planes(words[rows], bits), rows.stop
        nibbles = read_packed_outputs(matrix.scales, 4, start, stop).T[group_of_block]
        nibbles = np.pad(nibbles, ((0, len(nibbles) % 2), (0, 0)))
        return assemble(
            encoding,
            inputs,
            codes=np.pad(words, ((0, padded_rows - len(words)), (0, 0))).T,
            nibbles=(nibbles[0::2] | nibbles[1::2] * np.uint8(16)).T,
            block_bits=block_bits,
            block_starts=np.cumsum(block_bits) - block_bits,
            block_scales=matrix.max_scales.read().astype(np.float32)[group_of_block] / 256,
            permutation=_read_permutation(matrix.positions),
        )

    files = (matrix.codes, matrix.groups, matrix.scales, matrix.max_scales, matrix.positions)
    return stored_matrix((outputs, inputs), encoding, files, read_rows)


def _read_blocks(matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """The group and the width of each block of 32 inputs."""
    bits, first_rows = matrix.groups.read().view(np.uint16).astype(np.int64).reshape(-1, 2).T
    if not np.isin(bits, WIDTHS).all():
        raise CheckpointError(f"{matrix.groups} has widths of {sorted(set(bits.tolist()))} bits; EXL2 has {WIDTHS}.")
    blocks, spare = np.divmod(np.diff(first_rows, append=matrix.rows), bits)
    if first_rows[0] or spare.any() or (blocks < 1).any() or blocks.sum() * BLOCK_INPUTS != matrix.positions.size:
        raise CheckpointError(
            f"{matrix.groups} does not divide {matrix.positions.size} inputs into groups that are multiples of 32."
        )
    group_of_block = np.repeat(np.arange(len(bits)), blocks)
    return group_of_block, bits[group_of_block]


def _read_permutation(positions: FileArray) -> np.ndarray:
    values = positions.read()
    values = values.view(np.uint16) if positions.type == "I16" else values
    permutation = np.argsort(values)
    if not np.array_equal(values[permutation], np.arange(len(values))):
        raise CheckpointError(f"{positions} is not a permutation. The file is damaged.")
    return permutation
