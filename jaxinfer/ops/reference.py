"""The kernel contract in plain XLA: the oracle for the other back ends, and the fallback on any device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxinfer.ops import reference_attention, reference_choosing, reference_recurrence
from jaxinfer.ops.contract import Runs
from jaxinfer.ops.loops import zeros_after
from jaxinfer.pallas.recurrence_maths import Rows
from jaxinfer.quant.decode import decode_tiles
from jaxinfer.quant.encoding import TILE_OUTPUTS, UNTILED_ARRAYS, ceil_div
from jaxinfer.quant.kv import KVPages, Scoring, Sparsity
from jaxinfer.quant.tensor import QuantizedTensor

# Weights decoded at a time: what stays in a CPU's cache, and what hides the launches of a GPU.
SLICE_WEIGHTS = {"cpu": 2**19, "cuda": 2**24}
# Up to this many rows, a GPU multiplies as it decodes, and no weight goes back to memory.
FUSED_ROWS = 4


@dataclass(frozen=True)
class ReferenceKernels:
    platform: str = "cpu"

    @partial(jax.jit, static_argnames=("self", "out_dtype"))
    def matmul(
        self,
        x: Float[Array, "tokens inputs"],
        weights: Sequence[QuantizedTensor],
        out_dtype: DTypeLike,
        live_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "tokens padded_outputs"]:
        out = jnp.concatenate([self._sliced_matmul(x, weight, None, out_dtype) for weight in weights], axis=1)
        return out if live_rows is None else jnp.where(jnp.arange(len(x))[:, None] < live_rows, out, 0)

    @partial(jax.jit, static_argnames=("self", "out_dtype"))
    def expert_matmul(
        self,
        x: Float[Array, "rows inputs"],
        weights: Sequence[QuantizedTensor],
        rows_per_expert: Int[Array, " experts"],
        out_dtype: DTypeLike,
    ) -> Float[Array, "rows padded_outputs"]:
        block_rows = expert_block_rows(len(x), len(rows_per_expert))
        row_ends = jnp.cumsum(rows_per_expert)
        block_counts = -(-rows_per_expert // block_rows)
        block_ends = jnp.cumsum(block_counts)

        def add_block(block: Array, out: Array) -> Array:
            expert = jnp.sum(block_ends <= block)
            blocks_before = block - (block_ends[expert] - block_counts[expert])
            rows = row_ends[expert] - rows_per_expert[expert] + blocks_before * block_rows + jnp.arange(block_rows)
            x_block = x.at[rows].get(mode="clip")
            products = [self._sliced_matmul(x_block, weight, expert, out_dtype) for weight in weights]
            rows = jnp.where(rows < row_ends[expert], rows, len(x))
            return out.at[rows].set(jnp.concatenate(products, axis=1), mode="drop")

        out = zeros_after(x, (len(x), sum(weight.padded_outputs for weight in weights)), self._carried_type(out_dtype))
        return lax.fori_loop(0, block_ends[-1], add_block, out).astype(out_dtype)

    @partial(jax.jit, static_argnames=("self", "scale", "window", "soft_cap", "listed"))
    def paged_attention(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        pages: KVPages,
        page_table: Int[Array, "sequences max_pages"],
        query_starts: Int[Array, " sequences_plus_1"],
        context_lengths: Int[Array, " sequences"],
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None = None,
        sinks: Float[Array, "tokens heads"] | None = None,
        relative_bias: Float[Array, "tokens heads extent"] | None = None,
        horizons: Int[Array, " tokens"] | None = None,
        listed: bool = False,
    ) -> Float[Array, "tokens heads value_dim"]:
        operands = queries.astype(self._carried_type(queries.dtype))
        sequences, scoring = (page_table, query_starts, context_lengths), Scoring(scale, window, soft_cap, listed)
        batch = reference_attention.Operands(operands, pages, *sequences, scoring, sinks, relative_bias, horizons)
        return reference_attention.attend(batch, self.platform).astype(queries.dtype)

    @partial(jax.jit, static_argnames=("self", "sparsity"))
    def choose_groups(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        pages: KVPages,
        page_table: Int[Array, "sequences max_pages"],
        sequences: Int[Array, " tokens"],
        group_counts: Int[Array, " tokens"],
        sparsity: Sparsity,
    ) -> Int[Array, "tokens chosen"]:
        return reference_choosing.choose_groups(queries, pages, page_table, sequences, group_counts, sparsity)

    @partial(jax.jit, static_argnames=("self", "delta"))
    def recurrence(
        self,
        queries: Float[Array, "tokens key_heads key_dim"],
        keys: Float[Array, "tokens key_heads key_dim"],
        values: Float[Array, "tokens heads value_dim"],
        log_decays: Float[Array, "tokens heads"],
        strengths: Float[Array, "tokens heads"],
        state: Float[Array, "slots heads key_dim value_dim"],
        runs: Runs,
        *,
        delta: bool,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "slots heads key_dim value_dim"]]:
        rows = Rows(queries, keys, values, log_decays, strengths)
        return reference_recurrence.recur(rows, state, runs, delta, self.platform)

    def _carried_type(self, dtype: DTypeLike) -> DTypeLike:
        """XLA on a CPU widens a whole 16-bit array each time that a loop touches part of it."""
        return jnp.float32 if self.platform == "cpu" else dtype

    def _sliced_matmul(self, x: Array, weight: QuantizedTensor, expert: Array | None, out_dtype: DTypeLike) -> Array:
        """The loop is what bounds memory: without one, XLA decodes every weight before it multiplies any."""
        x = x.astype(self._carried_type(x.dtype))
        tiles = weight.padded_outputs // TILE_OUTPUTS
        size = slice_tiles(tiles, x.shape[1], self.platform)
        carried_type = self._carried_type(out_dtype)
        if size == tiles and self.platform != "cpu":  # Or else XLA decodes these for all of a stage's layers at once.
            x, weight = lax.optimization_barrier((x, weight))

        def product(first_tile: Array | int) -> Array:
            values = decode_tiles(_slice(weight, expert, first_tile, size))
            if self.platform != "cpu" and len(x) <= FUSED_ROWS:
                result = jnp.stack([jnp.sum(row[:, None, None] * values, axis=0) for row in x])
            else:
                values = values.astype(x.dtype)
                result = jnp.tensordot(x, values, 1, precision=_precision(x), preferred_element_type=jnp.float32)
            return result.reshape(len(x), -1).astype(carried_type)

        def write_slice(index: Array, out: Array) -> Array:
            first_tile = jnp.minimum(index * size, tiles - size)
            return lax.dynamic_update_slice(out, product(first_tile), (0, first_tile * TILE_OUTPUTS))

        if size == tiles:
            return product(0).astype(carried_type if expert is not None else out_dtype)
        out = zeros_after(x, (len(x), weight.padded_outputs), carried_type)
        out = lax.fori_loop(0, ceil_div(tiles, size), write_slice, out)
        return out if expert is not None else out.astype(out_dtype)


def slice_tiles(tiles: int, inputs: int, platform: str) -> int:
    """Tiles decoded at a time. The slices are even, since the last overlaps the one before it."""
    most = max(1, SLICE_WEIGHTS[platform] // (inputs * TILE_OUTPUTS))
    return ceil_div(tiles, ceil_div(tiles, most))


def expert_block_rows(rows: int, experts: int) -> int:
    """Twice an expert's fair share, so that most experts are decoded once."""
    return 1 if rows <= FUSED_ROWS else min(rows, ceil_div(2 * rows, experts))


def _slice(weight: QuantizedTensor, expert: Array | None, first_tile: Array | int, tiles: int) -> QuantizedTensor:
    leading = [index for index in (weight.layer.value if weight.layer else None, expert) if index is not None]

    def cut(name: str, array: Array) -> Array:
        if name in UNTILED_ARRAYS:
            return array[tuple(leading)]
        shape = tiles, *array.shape[-2:]
        return lax.dynamic_slice(array, (*leading, first_tile, 0, 0), (1,) * len(leading) + shape).reshape(shape)

    return replace(weight, arrays={name: cut(name, array) for name, array in weight.arrays.items()}, layer=None)


def _precision(operand: Array) -> lax.Precision:
    return lax.Precision.HIGHEST if operand.dtype == jnp.float32 else lax.Precision.DEFAULT
