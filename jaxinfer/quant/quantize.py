"""Our own quantizers, which need no calibration data and run while a model loads.

Each group of an output's inputs is quantized alone, so no way of slicing or sharding a matrix changes a number.
They are plain numpy: XLA would compile anew for every shape.
"""

from collections.abc import Callable

import numpy as np

from jaxinfer.quant.codebooks import table_values
from jaxinfer.quant.encoding import TILE_OUTPUTS, Encoding, ceil_div
from jaxinfer.quant.pack import FLOAT_DTYPES
from jaxinfer.quant.planes import pack_columns
from jaxinfer.quant.tensor import QuantizedTensor

INT8 = Encoding("affine", bits=8, group_size=128, zero_point=128)
INT6 = Encoding("affine", bits=6, group_size=32, zero_point=32)
INT4 = Encoding("affine", bits=4, group_size=32, zero_point=8)
NF4 = Encoding("table", bits=4, group_size=64, codebook="nf4")

CHUNK_WEIGHTS = 1 << 17
"""A search makes dozens of passes, so it works on pieces that stay in the CPU's cache."""
PEAK_CODES = {8: (127.0,), 6: (32.0, 31.0, 30.0), 4: (8.0, 7.0, 7.35, 7.7, 8.3, 8.65, 9.0)}
"""By width, the places that are tried for a group's largest weight. One past the last code clips it."""


def quantize(dense: QuantizedTensor, encoding: Encoding) -> QuantizedTensor:
    """Raises `FloatingPointError` for weights that are not finite, or too large for 16-bit scales."""
    values = dense.arrays["codes"].view(FLOAT_DTYPES[dense.encoding.float_type])
    specs = encoding.array_specs(dense.outputs, dense.inputs)
    tiles, size = len(values), encoding.group_size
    groups = ceil_div(values.shape[1], size)
    if spare := groups * size - values.shape[1]:
        values = np.pad(values, ((0, 0), (0, spare), (0, 0)))
    values = values.reshape(tiles * groups, size, TILE_OUTPUTS)

    choose: Callable[[np.ndarray, Encoding], tuple[np.ndarray, np.ndarray]]
    choose = _nearest_in_table if encoding.kind == "table" else _search_scales
    planes = np.empty((len(values), size * encoding.bits // 32, TILE_OUTPUTS), np.uint32)
    scales = np.empty((len(values), TILE_OUTPUTS), np.float16)
    step = CHUNK_WEIGHTS // (size * TILE_OUTPUTS)
    for start in range(0, len(values), step):
        chunk = slice(start, start + step)
        # With a column per group, every sum over a group is a sum of long rows.
        columns = _widen(np.ascontiguousarray(values[chunk].swapaxes(0, 1))).reshape(size, -1)
        with np.errstate(all="ignore"):
            codes, chunk_scales = choose(columns, encoding)
        planes[chunk] = pack_columns(codes, encoding.bits).reshape(planes.shape[1], -1, TILE_OUTPUTS).swapaxes(0, 1)
        scales[chunk] = chunk_scales.reshape(-1, TILE_OUTPUTS)
    if not np.isfinite(scales).all():
        raise FloatingPointError

    words = planes.reshape(tiles, -1, TILE_OUTPUTS)[:, : specs["codes"].shape[1]]
    arrays = {"codes": np.ascontiguousarray(words), "scales": scales.view(np.uint16).reshape(specs["scales"].shape)}
    return QuantizedTensor(arrays, encoding, dense.outputs, dense.inputs)


def _widen(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)


def _search_scales(weights: np.ndarray, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
    """Rounds each column in several ways, and keeps the one whose best scale leaves the least squared error."""
    lowest, highest = -encoding.zero_point, encoding.zero_point - 1
    largest, smallest = weights.max(axis=0), weights.min(axis=0)
    # There is one more code below zero than above, so a scale's sign puts the largest weight there.
    peak = np.where(largest > -smallest, -largest, -smallest)
    weights *= _reciprocal(peak)

    codes = np.empty_like(weights)
    best_fit, best_step = np.zeros_like(peak), np.zeros_like(peak)
    for peak_code in PEAK_CODES[encoding.bits]:
        _round(weights, peak_code, lowest, highest, codes)
        overlap = np.einsum("ig,ig->g", codes, weights)
        step = overlap / np.einsum("ig,ig->g", codes, codes)
        better = (fit := step * overlap) > best_fit
        best_fit, best_step = np.where(better, fit, best_fit), np.where(better, step, best_step)

    scales = (best_step * peak).astype(np.float16)
    _round(weights, peak * _reciprocal(scales.astype(np.float32)), lowest, highest, codes)
    codes += encoding.zero_point
    return codes.astype(np.uint8), scales


def _nearest_in_table(weights: np.ndarray, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
    table = table_values(encoding.codebook)
    scales = np.abs(weights).max(axis=0).astype(np.float16)
    weights *= _reciprocal(scales.astype(np.float32))
    codes = np.zeros(weights.shape, np.uint8)
    for boundary in (table[:-1] + table[1:]) / 2:
        codes += (weights > boundary).view(np.uint8)
    return codes, scales


def _round(weights: np.ndarray, factor: np.ndarray | float, lowest: int, highest: int, codes: np.ndarray) -> None:
    np.multiply(weights, factor, out=codes)
    np.rint(codes, out=codes)
    np.clip(codes, lowest, highest, out=codes)


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) > 1e-30, 1 / values, 0)
