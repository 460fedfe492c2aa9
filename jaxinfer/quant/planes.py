"""Packs codes whose outputs are already the minor axis, as in a tile."""

import numpy as np

from jaxinfer.quant.encoding import BLOCK_INPUTS, plane_widths


def pack_columns(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint8 codes `[inputs, outputs]` to uint32 words `[blocks * bits, outputs]`."""
    if spare := -len(codes) % BLOCK_INPUTS:
        codes = np.pad(codes, ((0, spare), (0, 0)))
    quads = codes.reshape(-1, 8, 4, codes.shape[1])
    planes = np.empty((len(quads), bits, codes.shape[1], 4), np.uint8)
    done = 0
    for width in plane_widths(bits):
        fields = quads if width == bits else (quads >> done) & ((1 << width) - 1)
        fields = fields.reshape(len(quads), width, 8 // width, 4, -1)
        merged = fields[:, :, 0]
        for field in range(1, 8 // width):
            # numpy multiplies bytes many times faster than it shifts them left.
            merged = merged | (fields[:, :, field] * np.uint8(1 << (width * field)))
        for byte in range(4):
            planes[:, done : done + width, :, byte] = merged[:, :, byte]
        done += width
    return planes.view(np.uint32).reshape(-1, codes.shape[1])
