"""Our own quantizers, which need no calibration data and run while a model loads.

Each group of an output's inputs is quantized alone, so no way of slicing or sharding a matrix changes a number.
They are plain numpy: XLA would compile anew for every shape.
"""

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

CHUNK_WEIGHTS = 1 << 18
"""Small enough for the CPU's cache over dozens of passes, and large enough that threads seldom wait for the GIL."""
PEAK_CODES = {6: (32.0, 31.0, 30.0), 4: (8.0, 7.5, 7.0, 8.5)}
"""By width, the places that are tried for a group's largest weight. One past the last code clips it."""
IMPORTANCE_FLOOR = 0.05


def quantize(dense: QuantizedTensor, encoding: Encoding) -> QuantizedTensor:
    """Raises `FloatingPointError` for weights that are not finite, or too large for 16-bit scales."""
    values = dense.arrays["codes"].view(FLOAT_DTYPES[dense.encoding.float_type])
    specs = encoding.array_specs(dense.outputs, dense.inputs)
    tiles, size = len(values), encoding.group_size
    groups = ceil_div(values.shape[1], size)
    if spare := groups * size - values.shape[1]:
        values = np.pad(values, ((0, 0), (0, spare), (0, 0)))
    values = values.reshape(tiles * groups, size, TILE_OUTPUTS)

    choose = {INT8: _nearest_integer, INT6: _search_scales, INT4: _search_scales, NF4: _nearest_in_table}[encoding]
    planes = np.empty((len(values), size * encoding.bits // 32, TILE_OUTPUTS), np.uint32)
    scales = np.empty((len(values), TILE_OUTPUTS), np.float16)
    step = CHUNK_WEIGHTS // (size * TILE_OUTPUTS)
    for start in range(0, len(values), step):
        chunk = slice(start, start + step)
        # With a column per group, every sum over a group is a sum of long rows.
        columns = np.ascontiguousarray(values[chunk].swapaxes(0, 1)).astype(np.float32).reshape(size, -1)
        with np.errstate(all="ignore"):
            codes, chunk_scales = choose(columns, encoding)
        planes[chunk] = pack_columns(codes, encoding.bits).reshape(planes.shape[1], -1, TILE_OUTPUTS).swapaxes(0, 1)
        scales[chunk] = chunk_scales.reshape(-1, TILE_OUTPUTS)
    if not np.isfinite(scales).all():
        raise FloatingPointError

    words = planes.reshape(tiles, -1, TILE_OUTPUTS)[:, : specs["codes"].shape[1]]
    arrays = {"codes": np.ascontiguousarray(words), "scales": scales.view(np.uint16).reshape(specs["scales"].shape)}
    return QuantizedTensor(arrays, encoding, dense.outputs, dense.inputs)


def _search_scales(weights: np.ndarray, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
    """Rounds each column in several ways, and keeps the one with the least error, in which large weights count more."""
    largest, smallest = weights.max(axis=0), weights.min(axis=0)
    # There is one more code below zero than above, so a scale's sign puts the largest weight there.
    peak = np.where(largest > -smallest, -largest, -smallest)
    weights *= _reciprocal(peak)
    energy = _dot(weights, weights)
    importance = np.abs(weights)
    importance += IMPORTANCE_FLOOR
    weighted = importance * weights

    codes = np.empty_like(weights)
    best_fit, best_factor = np.zeros_like(peak), np.zeros_like(peak)
    for peak_code in PEAK_CODES[encoding.bits]:
        _round(weights, peak_code, encoding, codes)
        overlap = _dot(codes, weighted)
        factor = _dot(np.square(codes, out=codes), importance) / overlap
        better = (fit := overlap / factor) > best_fit
        best_fit, best_factor = np.where(better, fit, best_fit), np.where(better, factor, best_factor)

    _round(weights, best_factor, encoding, codes)
    # The least-squares scale would shrink every weight a little, and that adds up over the layers. This one does not.
    scales = (peak * energy * _reciprocal(_dot(codes, weights))).astype(np.float16)
    return _unsigned(codes, encoding), scales


def _nearest_integer(weights: np.ndarray, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
    scales = (np.abs(weights).max(axis=0) / (encoding.zero_point - 1)).astype(np.float16)
    _round(weights, _reciprocal(scales.astype(np.float32)), encoding, weights)
    return _unsigned(weights, encoding), scales


def _nearest_in_table(weights: np.ndarray, encoding: Encoding) -> tuple[np.ndarray, np.ndarray]:
    table = table_values(encoding.codebook)
    scales = np.abs(weights).max(axis=0).astype(np.float16)
    weights *= _reciprocal(scales.astype(np.float32))
    codes = np.zeros(weights.shape, np.uint8)
    for boundary in (table[:-1] + table[1:]) / 2:
        codes += (weights > boundary).view(np.uint8)
    return codes, scales


def _round(weights: np.ndarray, factor: np.ndarray | float, encoding: Encoding, codes: np.ndarray) -> None:
    np.multiply(weights, factor, out=codes)
    np.rint(codes, out=codes)
    np.clip(codes, -encoding.zero_point, encoding.zero_point - 1, out=codes)


def _unsigned(codes: np.ndarray, encoding: Encoding) -> np.ndarray:
    return codes.astype(np.int8).view(np.uint8) + np.uint8(encoding.zero_point)


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ig,ig->g", left, right)


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) > 1e-30, 1 / values, 0)
