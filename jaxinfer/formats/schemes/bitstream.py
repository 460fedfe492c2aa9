"""Moves codes between the bit streams that quantizers write and our bit planes.

Arrays here are `[inputs, outputs]`, as both GPTQ and our tiles have them, so nothing is transposed on the way.
"""

import numpy as np

from jaxinfer.formats.safetensors.header import FileArray
from jaxinfer.quant.encoding import BLOCK_INPUTS, TILE_OUTPUTS, ceil_div, round_up
from jaxinfer.quant.planes import pack_columns

CHUNK_WORDS = 1 << 17
"""Work goes in pieces that stay in the CPU's cache."""
FIELD_SWAPS = {
    4: ((0x0000FF00, 8), (0x00F000F0, 4)),
    2: ((0x00CC00CC, 6), (0x0000F0F0, 12)),
}
"""At these widths a word of the stream holds the same codes as a word of our plane, in another order."""


def unpack_stream(words: np.ndarray, bits: int) -> np.ndarray:
    """32-bit words to uint8 codes, down the first axis. The first code is lowest; codes may straddle words."""
    blocks = _by_block(words, bits)
    codes = _unpack_blocks(blocks.swapaxes(0, 1))
    return codes.swapaxes(0, 1).reshape(-1, words.shape[1])


def stream_to_planes(words: np.ndarray, bits: int, order: np.ndarray | None = None) -> np.ndarray:
    """With `order`, code `i` of the result is the stream's code `order[i]`; a negative one is any code."""
    words = words.view(np.uint32)
    if order is None and bits == 8:
        return words
    if order is None and bits in FIELD_SWAPS:
        return swap_fields(words, FIELD_SWAPS[bits])

    # With the place in the block as the first axis, every step below runs over long, contiguous rows.
    blocks = _by_block(words, bits)
    if order is not None:
        block, place = np.divmod(_by_block(np.maximum(order, 0)[:, None], BLOCK_INPUTS)[..., 0].T, BLOCK_INPUTS)
        order = (place * len(blocks) + block).ravel()
    planes = np.empty((len(blocks) if order is None else len(order) // BLOCK_INPUTS, bits, words.shape[1]), np.uint32)
    step = round_up(ceil_div(CHUNK_WORDS, len(words)), TILE_OUTPUTS)
    for column in range(0, words.shape[1], step):
        codes = _unpack_blocks(blocks[..., column : column + step].swapaxes(0, 1))
        if order is not None:
            codes = codes.reshape(-1, codes.shape[2]).take(order, axis=0)
        packed = pack_columns(codes.reshape(BLOCK_INPUTS, -1), bits)
        planes[..., column : column + step] = packed.reshape(bits, len(planes), -1).swapaxes(0, 1)
    return planes.reshape(-1, words.shape[1])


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


def _by_block(array: np.ndarray, block_rows: int) -> np.ndarray:
    if spare := -len(array) % block_rows:
        array = np.pad(array, ((0, spare), (0, 0)))
    return array.reshape(-1, block_rows, array.shape[1])


def _unpack_blocks(words: np.ndarray) -> np.ndarray:
    """`[bits, ...]` words to `[32, ...]` codes."""
    bits = len(words)
    words = np.ascontiguousarray(words)
    stream = [(word >> shift).astype(np.uint8) for word in words for shift in (0, 8, 16, 24)]
    codes = np.empty((BLOCK_INPUTS, *words.shape[1:]), np.uint8)
    for index, code in enumerate(codes):
        byte, shift = divmod(index * bits, 8)
        np.right_shift(stream[byte], shift, out=code)
        if shift + bits > 8:
            code |= stream[byte + 1] * np.uint8(1 << (8 - shift))
    codes &= (1 << bits) - 1
    return codes
