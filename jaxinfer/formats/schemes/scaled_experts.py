"""Experts as Inkling 2 is published: each layer's in NVFP4 or MXFP8, with no `quantization_config` that says so."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from jaxinfer.errors import CheckpointError
from jaxinfer.formats.checkpoint import StoredTensor
from jaxinfer.formats.safetensors.header import FileArray
from jaxinfer.formats.schemes.bitstream import stream_to_planes
from jaxinfer.formats.schemes.scheme import Arrays, stored_matrix, take
from jaxinfer.quant.encoding import BLOCK_INPUTS, Encoding
from jaxinfer.quant.pack import assemble
from jaxinfer.quant.tensor import QuantizedTensor

NVFP4 = Encoding("table", "float32", bits=4, group_size=16, codebook="mxfp4")
"""A scale is a group's times its expert's, which no narrower type holds exactly."""
MXFP8 = Encoding("table", "bfloat16", bits=8, group_size=32, codebook="fp8_e4m3")

SCALES = re.compile(r"(.*\.experts)\.(w13|w2)_weight_scale")
_PROJECTIONS = {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}
"""Those of one stack take turns along its outputs."""


class ScaledExperts:
    """The codes arrive cut into experts, as `….experts.N.w13`. Their scales are still stacks."""

    notes: tuple[str, ...] = ()

    def __init__(self, tensor_names: Collection[str]) -> None:
        self.name = "nvfp4" if any(name.endswith("_weight_amax") for name in tensor_names) else "mxfp8"

    def take_matrices(self, arrays: Arrays) -> dict[str, StoredTensor]:
        tensors = {}
        for name, scope, stack in [(name, *match.groups()) for name in arrays if (match := SCALES.fullmatch(name))]:
            is_nvfp4 = f"{scope}.{stack}_weight_amax" in arrays
            scales = arrays.pop(name).expect(("F8_E4M3",) if is_nvfp4 else ("U8", "F8_E8M0"), None, None, None)
            encoding, (experts, rows, groups) = NVFP4 if is_nvfp4 else MXFP8, scales.shape
            turns, inputs = len(_PROJECTIONS[stack]), groups * encoding.group_size
            if rows % turns or inputs % BLOCK_INPUTS:
                raise CheckpointError(f"{scales} has the shape {list(scales.shape)}, which is not supported.")
            if is_nvfp4:
                largest = take(arrays, scope, f"{stack}_weight_amax").expect(("F32",), experts)
                divisor = take(arrays, scope, f"{stack}_weight_outer_scale_denominator").expect(("F32",), 1)
            for expert in range(experts):
                codes = take(arrays, f"{scope}.{expert}", stack)
                codes.expect(("U8" if is_nvfp4 else "F8_E4M3",), rows, inputs * encoding.bits // 8)
                own = scales.rows(expert, expert + 1).reshaped(rows, groups)
                widen = (
                    partial(_nvfp4_scales, largest.rows(expert, expert + 1), divisor) if is_nvfp4 else _powers_of_two
                )
                for turn, projection in enumerate(_PROJECTIONS[stack]):
                    tensors[f"{scope}.{expert}.{projection}.weight"] = _matrix(encoding, codes, own, widen, turn, turns)
        return tensors

    def estimate(self, module: str, outputs: int, inputs: int) -> None:
        """The config does not say which layers have which type."""


def _matrix(
    encoding: Encoding,
    codes: FileArray,
    scales: FileArray,
    widen: Callable[[np.ndarray], np.ndarray],
    turn: int,
    turns: int,
) -> StoredTensor:
    inputs = scales.shape[1] * encoding.group_size

    def read_rows(start: int, stop: int) -> QuantizedTensor:
        own_codes, own_scales = (
            array.rows(start * turns, stop * turns).read()[turn::turns] for array in (codes, scales)
        )
        planes = stream_to_planes(own_codes.view(np.uint32).T, encoding.bits).T
        return assemble(encoding, inputs, codes=planes, scales=widen(own_scales))

    tensor = stored_matrix((codes.shape[0] // turns, inputs), encoding, (codes, scales), read_rows)
    return replace(tensor, stored_bytes=tensor.stored_bytes // turns)


def _nvfp4_scales(largest: FileArray, divisor: FileArray, scales: np.ndarray) -> np.ndarray:
    """The codebook's values are doubled, to make them whole numbers."""
    top, bottom = largest.read()[0], divisor.read()[0]
    if not (0 <= top < np.inf and 0 < bottom < np.inf):
        raise CheckpointError(f"{largest} gives the scale {top} / {bottom}. The file is damaged; download it again.")
    return scales.astype(np.float32) * (top / bottom / 2)


def _powers_of_two(exponents: np.ndarray) -> np.ndarray:
    return exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).astype(ml_dtypes.bfloat16)
