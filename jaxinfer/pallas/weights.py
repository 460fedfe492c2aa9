"""Decodes a tile of weights in the registers from which the tensor cores read it."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxinfer.pallas import triton
from jaxinfer.pallas.float8 import widen_e4m3
from jaxinfer.pallas.tiles import Card, MatmulTile
from jaxinfer.quant.decode import Part
from jaxinfer.quant.encoding import BLOCK_INPUTS, TILE_OUTPUTS, UNTILED_ARRAYS
from jaxinfer.quant.tensor import QuantizedTensor

# This many threads share a row of a tensor core's operand, taking turns at a few inputs each.
_ROW_THREADS = 4


@dataclass(frozen=True)
class WeightSource:
    """A `decode.Source` over references."""

    weight: QuantizedTensor
    codebook: triton.Ref | None
    expert: tuple[Array, ...]
    """Empty, or one index."""
    outputs: Int[Array, " outputs"]
    overruns: bool
    """Whether the last step reads past the last block. It then rereads the last row, and meets activations of zero."""

    def read(self, name: str, rows: Array) -> Array:
        ref = self.weight.arrays[name]
        if name in UNTILED_ARRAYS:
            return triton.load(ref, *self.expert, jnp.minimum(rows, ref.shape[-1] - 1)[:, None])
        if self.overruns:
            rows = jnp.minimum(rows, ref.shape[-2] - 1)
        tiles = jnp.minimum(lax.div(self.outputs, TILE_OUTPUTS), ref.shape[-3] - 1)
        return triton.load(ref, *self.expert, tiles[None], rows[:, None], lax.rem(self.outputs, TILE_OUTPUTS)[None])

    def look_up(self, indexes: Array) -> Array:
        if self.weight.encoding.codebook == "fp8_e4m3":
            return jnp.where(indexes & 0x7F == 0x7F, 0, widen_e4m3(indexes)).astype(jnp.float32)
        assert self.codebook is not None
        return triton.load(self.codebook, indexes)

    def expand(self, rows: Array, count: int, part: Part) -> Array:
        """Triton keeps joined values in one thread. Shifting by an iota would send every weight through memory."""
        return _interleave([part(rows, index) for index in range(count)])


def _interleave(parts: list[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    joined = jnp.stack([_interleave(parts[::2]), _interleave(parts[1::2])], axis=-1)
    return joined.swapaxes(1, 2).reshape(-1, joined.shape[1])


def turn_inputs(card: Card, tile: MatmulTile, weight: QuantizedTensor, dtype: Any) -> int | None:
    """How many neighbouring inputs Triton gives each thread in turn, or None where the order does not matter.

    This mirrors Triton's own rule. Were it wrong, results would be the same, only slower.
    """
    if weight.encoding.kind == "dense" or dtype == jnp.float32:
        return None
    if card.capability[0] == 9 and tile.rows >= 16:
        return 2
    highs = weight.arrays.get("index_highs")
    return 8 if highs is not None and highs.dtype.itemsize == 1 else 4


def in_thread_order(operand: Float[Array, "rows columns"], axis: int, turn: int | None) -> Float[Array, "rows columns"]:
    """Reorders inputs so that each thread's turns add up to one whole block, which it can decode on its own.

    Activations and weights are reordered alike, so their product is unchanged.
    """
    if turn is None:
        return operand
    cut = (*operand.shape[:axis], -1, _ROW_THREADS, BLOCK_INPUTS // turn, turn, *operand.shape[axis + 1 :])
    return operand.reshape(cut).swapaxes(axis + 1, axis + 2).reshape(operand.shape)
