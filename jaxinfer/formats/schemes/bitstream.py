"""Moves codes between the bit streams that quantizers write and our bit planes.

Arrays here are `[inputs, outputs]`, as both GPTQ and our tiles have them, so nothing is transposed on the way.
"""

import numpy as np

from jaxinfer.formats.safetensors.header import FileArray
from jaxinfer.quant.encoding import BLOCK_INPUTS, ceil_div
from jaxinfer.quant.planes import pack_columns

CHUNK_WORDS = 1 << 16
"""Work goes in pieces that stay in the CPU's cache."""
FIELD_SWAPS = {
    4: ((0x0000FF00, 8), (0x00F000F0, 4)),
    2: ((0x00CC00CC, 6), (0x0000F0F0, 12)),
}
"""At these widths a word of the stream holds the same codes as a word of our plane, in another order."""


def unpack_stream(words: np.ndarray, bits: int) -> np.ndarray:
    """32-bit words to uint8 codes, down the first axis. The first code is lowest; codes may straddle words."""
    if spare := -len(words) % bits:
        words = np.pad(words, ((0, spare), (0, 0)))
    words = words.view(np.uint32).reshape(-1, bits, words.shape[1])
    codes = np.empty((len(words), BLOCK_INPUTS, words.shape[2]), np.uint8)
    for index in range(BLOCK_INPUTS):
        row, shift = divmod(index * bits, 32)
        np.right_shift(words[:, row], shift, out=codes[:, index], casting="unsafe")
        if shift + bits > 32:
            codes[:, index] |= (words[:, row + 1] << (32 - shift)).astype(np.uint8)
    codes &= (1 << bits) - 1
    return codes.reshape(-1, codes.shape[2])


def stream_to_planes(words: np.ndarray, bits: int, order: np.ndarray | None = None) -> np.ndarray:
    """With `order`, code `i` of the result is the stream's code `order[i]`; a negative one is any code."""
    words = words.view(np.uint32)
    if order is None and bits == 8:
        return words
    if order is None and bits in FIELD_SWAPS:
        return swap_fields(words, FIELD_SWAPS[bits])
    step = max(1, 4 * CHUNK_WORDS // len(words))
    pieces = []
    for column in range(0, words.shape[1], step):
        codes = unpack_stream(np.ascontiguousarray(words[:, column : column + step]), bits)
        pieces.append(pack_columns(codes if order is None else codes[order], bits))
    return np.concatenate(pieces, axis=1)


def swap_fields(words: np.ndarray, swaps: tuple[tuple[int, int], ...]) -> np.ndarray:
    """For each `(mask, distance)`, the masked bits of a word trade places with those `distance` above them."""
    result = np.array(words, order="K")
    flat = result.ravel(order="K")
    for start in range(0, len(flat), CHUNK_WORDS):
        chunk = flat[start : start + CHUNK_WORDS]
        for mask, distance in swaps:
            differing = chunk >> distance
            differing ^= chunk
            differing &= mask
            differing *= (1 << distance) + 1
            chunk ^= differing
    return result


def read_packed_outputs(array: FileArray, bits: int, start: int, stop: int) -> np.ndarray:
    """Outputs `start` to `stop` of `[groups, words]`, whose streams run along the outputs, as `[outputs, groups]`."""
    first_block, skipped = divmod(start, BLOCK_INPUTS)
    words = array.read_columns(first_block * bits, min(ceil_div(stop, BLOCK_INPUTS) * bits, array.shape[1]))
    return unpack_stream(words.T, bits)[skipped : skipped + stop - start]
