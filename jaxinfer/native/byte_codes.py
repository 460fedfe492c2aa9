"""The unsigned bytes that the native kernels decode codes to, and how large the activations that meet them may be."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxinfer.quant.codebooks import LATTICES, lattice_points, table_values
from jaxinfer.quant.encoding import BLOCK_INPUTS, Encoding

WIDE_ZERO = 128
"""The byte for zero in codes that use all eight bits."""

_LARGEST_NARROW_VALUE = 43
_LARGEST_NARROW_MIXED_CODE = 63
_LARGEST_SUM, _LARGEST_ACTIVATION = 2**15 - 1, 127
_LEVELS = 16


class ByteCodes(NamedTuple):
    words: np.ndarray
    step: float
    """What one unit stands for."""
    zero: int


@cache
def byte_codes(codebook: str) -> ByteCodes:
    return _lattice(codebook) if codebook in LATTICES else _table(codebook)


def activation_rounding(encoding: Encoding) -> tuple[float, ...]:
    """Rounding in src/calls.h."""
    largest = _largest_codes(encoding)
    limits = (_limit(terms, largest.get(terms, 0)) for terms in (2, BLOCK_INPUTS // 4, BLOCK_INPUTS // 2))
    # Other encodings pad their outputs with scales of zero, which a mixed one cannot hold.
    return *limits, 0xFFFFF000 if encoding.kind == "mixed" else 0xFFFFFFFF


def _largest_codes(encoding: Encoding) -> dict[int, int]:
    """By the number of products in a 16-bit sum."""
    if encoding.kind == "mixed":
        return {2: 255, BLOCK_INPUTS // 2: _LARGEST_NARROW_MIXED_CODE}
    code = 2**encoding.bits - 1 if encoding.kind == "affine" else 2 * byte_codes(encoding.codebook).zero
    if code >= 255:
        return {2: 255}
    in_halves = (encoding.group_size | encoding.subgroup_size) % BLOCK_INPUTS
    return {BLOCK_INPUTS // (4 if in_halves else 2): code}


def _limit(terms: int, code: int) -> float:
    if terms * code * _LARGEST_ACTIVATION <= _LARGEST_SUM:
        return math.inf
    # Each term may be rounded up by a half. A pair needs no margin: at worst it saturates, by under a unit.
    room = _LARGEST_SUM // code - (terms // 2 if terms > 2 else 0)
    return room // terms * terms  # Equal activations are then exact.


def _table(codebook: str) -> ByteCodes:
    """The bytes that come closest. GGUF's tables and E2M1 are met exactly."""
    values = table_values(codebook).astype(np.float64)
    largest = np.abs(values).max()
    if np.array_equal(2 * values, np.round(2 * values)) and 2 * largest <= _LARGEST_NARROW_VALUE:
        step, zero = 0.5, int(2 * largest)
    else:
        steps = largest / np.arange(127, 63, -1)
        step, zero = min(steps, key=lambda step: np.square(np.round(values / step) * step - values).sum()), WIDE_ZERO
    return ByteCodes((np.round(values / step) + zero).astype(np.uint8).view(np.uint32), float(step), zero)


def _lattice(codebook: str) -> ByteCodes:
    """As src/simd/lattice.h and lattice_permutes.h read it."""
    points = lattice_points(codebook)
    unit = int(np.gcd.reduce(points, axis=None))
    points = points // unit
    levels, nibbles = np.unique(points, return_inverse=True)
    nibbles = nibbles.reshape(points.shape)
    entries = points if points.shape[1] == 4 else nibbles[:, :4] | nibbles[:, 4:] << 4
    inputs = np.arange(points.shape[1])
    places = 8 * (inputs % 2) + 4 * (inputs % 4 // 2) + 2 * (inputs // 4)
    short_entries = (nibbles << places).sum(axis=1).astype("<u2").view(np.uint8)
    tables = [np.resize(levels, _LEVELS), entries.reshape(-1)] + [short_entries] * LATTICES[codebook].signed
    octets = np.concatenate(tables).astype(np.uint8)
    return ByteCodes(octets.view(np.uint32), unit * LATTICES[codebook].step, int(np.abs(points).max()))
